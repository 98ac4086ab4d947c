"""Constrained decoding: finite automata, their token-level tables, and JSON Schema."""
