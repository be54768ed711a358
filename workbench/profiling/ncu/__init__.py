"""Nsight Compute: running it, reading what it writes, and saying what the counters mean."""
