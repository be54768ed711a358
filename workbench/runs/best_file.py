"""Composes best.py: the best kernel, then its table from shape to config. The table does not need the workbench."""

from workbench.records import AUTOTUNE, ShapeResult

_MARK = "\n\n# The configs that won the search, by the sizes of the tensor arguments. Other sizes get the defaults.\n"
_DISPATCH = """

def _with_winners(untuned):
    import functools

    table = {tuple(map(tuple, winner["sizes"])): winner["config"] for winner in WINNERS}

    @functools.wraps(untuned)
    def tuned(*args, **config):
        sizes = tuple(tuple(arg.shape) for arg in args if hasattr(arg, "shape"))
        return untuned(*args, **{**table.get(sizes, {}), **config})

    return tuned


run = _with_winners(run)
"""


def compose(source: str, results: list[ShapeResult]) -> str:
    rows = [
        {
            "shape": each.shape,
            "sizes": each.sizes,
            "config": {key: value for key, value in each.config.items() if key != AUTOTUNE},
        }
        for each in results
    ]
    if not any(row["config"] for row in rows):
        return source
    table = "".join(f"    {row!r},\n" for row in rows)
    return f"{without_table(source)}{_MARK}WINNERS = [\n{table}]\n{_DISPATCH}"


def without_table(source: str) -> str:
    """Strips the config table from a kernel that was a best.py. If the user added code after it, nothing is removed."""
    head, _, tail = source.partition(_MARK)
    return head.rstrip("\n") + "\n" if tail.endswith(_DISPATCH) or not tail else source
