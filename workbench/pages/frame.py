"""Renders the templates of offline pages. Every value is escaped, and an undefined one is an error."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from workbench.templates import environment
from workbench.text import printable

HERE = Path(__file__).parent


@functools.cache
def _environment(folder: Path) -> jinja2.Environment:
    return environment([folder, HERE])


def render(template: Path, **values: Any) -> str:
    """Renders a template. A page extends `frame.html.j2`, fills `title` and `body`, and may import `parts.html.j2`."""
    return printable(_environment(template.parent).get_template(template.name).render(values))
