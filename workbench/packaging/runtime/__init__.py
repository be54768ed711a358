"""What an exported operator needs at run time. These files are copied into each export, and import only PyTorch."""
