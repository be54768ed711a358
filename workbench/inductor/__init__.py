"""Generates a starting kernel with TorchInductor for a problem that has none. The entry point is in `start.py`."""
