"""Devices, memory, shape buckets, the compilation cache and CPU kernels."""
