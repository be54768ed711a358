"""Writes a kernel as a KernelBench solution: one file with a class `ModelNew`."""

import ast
import functools
import keyword
import symtable
from typing import cast

from workbench.errors import UserError


def solution(kernel: str, task: str, input_count: int, state_names: list[str]) -> str:
    model = _model_new(task, input_count, state_names)
    if clashes := sorted(_assigned(model) & _assigned(kernel)):
        raise UserError(
            f"The kernel and the task's model both define {', '.join(clashes)}, and must share one file. Rename it "
            "in a copy of best.py, and have that judged with `workbench tune TASK --start COPY --rounds 0`."
        )
    return f"{kernel.rstrip()}\n\n\n# The task's model, with the kernel as its forward pass.\n{model}\n"


def _model_new(task: str, input_count: int, state_names: list[str]) -> str:
    """Returns `ModelNew` and all it needs. It keeps the task's constructor, so that a seed gives the same weights."""
    statements = ast.parse(task).body
    model = next((each for each in statements if isinstance(each, ast.ClassDef) and each.name == "Model"), None)
    if model is None:
        model = cast(ast.ClassDef, ast.parse("class ModelNew(Model): ...").body[0])
        statements.append(model)
    else:
        model.name = "ModelNew"
        for node in (node for each in statements for node in ast.walk(each)):
            if isinstance(node, ast.Name) and node.id == "Model":
                node.id = model.name
    inputs = [f"input_{place}" for place in range(input_count)]
    state = [functools.reduce(_attribute, name.split("."), "self") for name in state_names]
    forward = ast.parse(f"def forward({', '.join(['self', *inputs])}): return run({', '.join(inputs + state)})")
    model.body = [each for each in model.body if getattr(each, "name", "") != "forward"] + forward.body

    kept: list[ast.stmt] = [model]
    while more := [each for each in statements if each not in kept and _bound(each) & set().union(*map(_read, kept))]:
        kept += more
    return "\n".join(ast.unparse(each) for each in statements if each in kept)


def _attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"getattr({owner}, {name!r})"


def _read(statement: ast.stmt) -> set[str]:
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} | {"*"}


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    return {each.get_name() for each in _symbols(ast.unparse(statement)) if each.is_assigned() or each.is_imported()}


def _assigned(source: str) -> set[str]:
    return {each.get_name() for each in _symbols(source) if each.is_assigned()}


def _symbols(source: str) -> list[symtable.Symbol]:
    return symtable.symtable(source, "", "exec").get_symbols()
