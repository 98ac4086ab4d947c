"""Metrics, judges, sweeps and plots."""
