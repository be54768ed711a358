"""A starting kernel for a problem that has none, taken from TorchInductor. `start.py` is the way in."""
