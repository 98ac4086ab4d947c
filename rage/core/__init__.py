"""Pytrees, protocols, argument checks and `jit`, shared by all other packages."""
