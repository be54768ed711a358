"""Searches for the fastest config. It depends only on a list of configs and a function that measures one."""

from workbench.search.choosing import minimize

__all__ = ["minimize"]
