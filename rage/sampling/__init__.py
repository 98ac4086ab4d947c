"""Logits filters, penalties and samplers."""
