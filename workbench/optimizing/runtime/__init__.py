"""What a model's package runs. It needs only PyTorch and Triton, and each package has a copy."""
