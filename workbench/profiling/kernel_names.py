"""Shortens the names of C++ kernels for display."""

import re

from workbench.text import one_line


def short_name(name: str) -> str:
    """Drops the return type, namespaces and parameters. Template arguments stay, as they often tell kernels apart."""
    name = re.sub(
        r"^void |^\w*[\w:]*enable_if<.*?>::type |(?:\w+|<?unnamed>|\(anonymous namespace\))::(?!kernel<)", "", name
    )
    name = re.sub(r"\((?:int|bool|unsigned \w+)\)", "", name)
    return one_line(re.sub(r"(?<=.)\([^()]*\)$", "", name), 60)
