"""Analyzes whole programs: it reads PyTorch traces and Nsight Systems files, and ranks their bottlenecks."""
