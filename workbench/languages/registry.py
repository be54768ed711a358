"""Finds the kernel languages, and a problem's starting kernels and variants in each. A candidate may mix them."""

import contextlib
import io
import re
import tokenize
from pathlib import Path

from workbench import bundle
from workbench.hardware.gpus import Gpu
from workbench.languages.language import Language
from workbench.plugins import discover

DEFAULT = "triton"


def languages() -> dict[str, Language]:
    """Returns the languages by name, the default first."""
    found = discover("workbench.languages", "LANGUAGE")
    return {DEFAULT: found[DEFAULT]} | found


def family(language: str, extended: bool) -> list[str]:
    """Returns a language and, if `extended`, those that add to it."""
    return [language, *(name for name, each in languages().items() if extended and each.extends == language)]


def runs_on(source: str, gpu: Gpu) -> bool:
    """Returns whether a kernel is meant for a GPU. One for Hopper alone says so with `ARCHITECTURES = [90]`."""
    listed = re.search(r"^ARCHITECTURES *= *[\[(]([\d, ]*)", source, re.MULTILINE)
    return not listed or (gpu.vendor == "nvidia" and str(gpu.arch) in re.findall(r"\d+", listed[1]))


def language_of(kernel: Path) -> str:
    """Returns a file's language, from the names in its code and not its comments or strings. The file may be broken."""
    names = set()
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(io.StringIO(bundle.read(kernel)).readline):
            names.add(token.string)
    return next((name for name, language in languages().items() if language.markers & names), DEFAULT)


def start_of(file: Path, language: str = DEFAULT) -> Path | None:
    """Returns the starting kernel beside a problem file, if any. Only a file named problem.py can have one."""
    names = (f"start_{language}.py", "start.py") if file.name == "problem.py" else ()
    return next((start for start in map(file.with_name, names) if start.is_file()), None)


def variants_of(file: Path, language: str | None = None) -> list[Path]:
    variants = sorted(file.parent.glob("variants/[!_.]*.py")) if file.name == "problem.py" else []
    return [variant for variant in variants if language in (None, language_of(variant))]


def kernels_of(file: Path) -> list[Path]:
    """Returns every start and variant, in all languages."""
    return [*dict.fromkeys(filter(None, (start_of(file, name) for name in languages()))), *variants_of(file)]
