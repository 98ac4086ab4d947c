"""Energy search, its costs and targets, steering vectors and classifier-free guidance."""
