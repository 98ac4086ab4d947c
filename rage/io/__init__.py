"""Files, Hub downloads, checkpoints and progress output."""
