"""Beam search, sequential Monte Carlo and best-of-N."""
