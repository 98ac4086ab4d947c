"""Batched generation from the host: `complete` and `stream`."""
