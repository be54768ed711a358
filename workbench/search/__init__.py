"""Parameter search. It sees a list of configs and a function, and nothing else."""

from workbench.search.choosing import minimize

__all__ = ["minimize"]
