"""The decode step, the scan over it, scoring and speculative decoding."""
