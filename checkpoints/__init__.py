"""The weights that ship with rage, one folder a model."""
