"""Neural network layers: linear, normalization, rotary embedding, attention and the KV cache."""
