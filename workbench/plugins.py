"""Discovers plugins such as languages and task formats, so that adding one takes a new folder and no other edit."""

import functools
import pkgutil
from importlib import import_module
from typing import Any


@functools.cache
def discover(package: str, attribute: str) -> dict[str, Any]:
    """Returns the `attribute` of each subpackage, by the subpackage's name."""
    names = [each.name for each in pkgutil.iter_modules(import_module(package).__path__) if each.ispkg]
    return {name: getattr(import_module(f"{package}.{name}"), attribute) for name in names}
