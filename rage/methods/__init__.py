"""Decoding methods from the literature. They use only rage's public API, so each is also an example to copy."""
