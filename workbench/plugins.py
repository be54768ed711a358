"""Finds the implementations of a seam, so that a new one is a new folder and edits no other file."""

import functools
import pkgutil
from importlib import import_module
from typing import Any


@functools.cache
def discover(package: str, attribute: str) -> dict[str, Any]:
    """Returns the `attribute` of each subpackage, by the subpackage's name."""
    names = [each.name for each in pkgutil.iter_modules(import_module(package).__path__) if each.ispkg]
    return {name: getattr(import_module(f"{package}.{name}"), attribute) for name in names}
