"""Writes a problem file for a function or a module and its example inputs."""
