"""The names of C++ kernels, cut to what a person reads."""

import re

from workbench.text import one_line


def short_name(name: str) -> str:
    """Without the return type, the namespaces and the parameters. Template arguments often tell kernels apart."""
    name = re.sub(
        r"^void |^\w*[\w:]*enable_if<.*?>::type |(?:\w+|<?unnamed>|\(anonymous namespace\))::(?!kernel<)", "", name
    )
    name = re.sub(r"\((?:int|bool|unsigned \w+)\)", "", name)
    return one_line(re.sub(r"(?<=.)\([^()]*\)$", "", name), 60)
