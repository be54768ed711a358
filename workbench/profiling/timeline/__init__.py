"""Whole programs: PyTorch traces and Nsight Systems files, from events to ranked bottlenecks."""
