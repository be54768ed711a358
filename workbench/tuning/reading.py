"""What an agent can `read`: recipes, shipped kernels, earlier rounds, and the installed Triton's documentation."""

import contextlib
import difflib
import inspect
import pkgutil
import re
from pathlib import Path

from workbench import bundle, catalog
from workbench.errors import UserError
from workbench.languages import registry
from workbench.runs import best_file, wording
from workbench.runs.reader import Run
from workbench.text import fenced, one_line, read_source, shorten

MAX_DOCUMENTATION = 8000
_HOPPER = "triton.experimental.gluon.language.nvidia.hopper"
_ALIASES = {"tl": "triton.language", "libdevice": "triton.language.extra.libdevice", "triton": "triton"}
_ALIASES |= {
    "gl": "triton.experimental.gluon.language",
    **{name: f"{_HOPPER}.{name}" for name in ("tma", "mbarrier", "async_copy")},
    "hopper": _HOPPER,
    "TensorDescriptor": "triton.tools.tensor_descriptor.TensorDescriptor",
}


def recipes() -> dict[str, Path]:
    found = {
        path.stem: path for folder in reversed(catalog.folders("prompts")) for path in folder.glob("recipes/[!.]*.md")
    }
    return dict(sorted(found.items()))


def recipe_titles() -> dict[str, str]:
    return {
        name: one_line(read_source(path, "Markdown").partition("\n")[0].lstrip("# "))
        for name, path in recipes().items()
    }


def shipped_kernels() -> dict[str, Path]:
    return {
        f"{name}/{path.stem}": path for name, file in catalog.problems().items() for path in registry.kernels_of(file)
    }


def read(name: str, run: Run | None = None) -> str:
    """Returns the text that `name` stands for. Raises UserError, which lists what there is."""
    name, kernels = name.strip().strip("`"), shipped_kernels()
    plain = re.sub(r"^(?:kernels|(?:prompts/)?recipes?)[/ :]+|variants/|\.(?:py|md)$", "", name)
    if (recipe := re.sub(r"[ _]", "-", plain.lower()).replace("iz", "is")) in recipes():
        return read_source(recipes()[recipe], "Markdown")
    if plain in kernels:
        return bundle.read(kernels[plain])
    if ours := [each for each in kernels if each.startswith(f"{plain}/")]:
        return f"The kernels of {plain} are, in order: {', '.join(ours)}."
    if run and (number := re.fullmatch(r"(?:rounds?[ /_:]*)?(\d{1,9})(?:/kernel)?", plain, re.IGNORECASE)):
        return _round(run, int(number[1]))
    if documentation := _documentation(name):
        return documentation
    guesses = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(plain, [*recipes(), *kernels], 1))
    raise UserError(
        f"There is nothing named {one_line(name, 60)!r}.{guesses} The recipes are {', '.join(recipes())}. A problem's "
        f"name lists its kernels: {', '.join(catalog.problems())}. The installed Triton's names are such as tl.dot."
    )


def _round(run: Run, number: int) -> str:
    each, evaluation, source = run.round(number), run.evaluation(number), run.kernel(number)
    parts = [f"Round {number}: {each.proposed.idea}", each.proposed.plan, wording.round_result(run, each)]
    parts += [evaluation.reason if evaluation and evaluation.verdict != "pass" else ""]
    return "\n\n".join(filter(None, [*parts, source and fenced(best_file.without_table(source), "python")]))


def _documentation(name: str) -> str | None:
    first, *rest = name.removesuffix("()").split(".")
    if first not in _ALIASES and not rest:
        first, rest = "tl", [first]
    if first not in _ALIASES or not all(part.isidentifier() and not part.startswith("_") for part in rest):
        return None
    try:
        found = pkgutil.resolve_name(".".join([_ALIASES[first], *rest]))
    except (ImportError, AttributeError, ValueError):
        return None
    found, signature = getattr(found, "fn", found), ""  # A @triton.jit function wraps the plain one.
    with contextlib.suppress(TypeError, ValueError):
        public = [each for each in inspect.signature(found).parameters.values() if not each.name.startswith("_")]
        signature = f"({', '.join(str(each.replace(annotation=each.empty)) for each in public)})"
    members = [each for each in dir(found) if not each.startswith("_")] if inspect.ismodule(found) else []
    parts = [f"{name}{signature}", inspect.getdoc(found) or "It has no docstring.", ", ".join(members)]
    return shorten("\n\n".join(filter(None, parts)), MAX_DOCUMENTATION)
