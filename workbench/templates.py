"""The one Jinja set-up, for prompts, pages and exports. An undefined variable is an error."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from workbench import text

FILTERS = {
    "fenced": text.fenced,
    "line": text.one_line,
    "shape": text.format_shape,
    "config": text.format_config,
    "time": text.format_time,
    "percent": "{:.0%}".format,
}


def environment(folders: Sequence[Path], **filters: Any) -> jinja2.Environment:
    """Returns an environment that takes each template from the first folder that has it. HTML and SVG are escaped."""
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders, encoding="utf-8-sig"),
        autoescape=jinja2.select_autoescape(["html.j2", "svg.j2", "css"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    made.filters |= FILTERS | filters
    return made
