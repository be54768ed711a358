"""Records an unchanged PyTorch program: `workbench profile` and `workbench.profile`."""
