"""Runs a KernelBench task's file with other values in place of its integer constants."""

import ast
from typing import Any

from workbench.problems.formats.kernelbench import model
from workbench.records import Shape

LARGEST_SETTING = 16
"""The largest integer that is taken for a setting, such as a window, stride or head count. Larger ones are sizes."""
_MAKERS = ("get_inputs", "get_init_inputs")
_TABLE = "__sizes__"


class TaskScript:
    def __init__(self, source: str, file_name: str) -> None:
        self._file_name = file_name
        tree, lifter = ast.parse(source, file_name), _Lifter()
        # Go backwards, so that of two assignments to a name, the last one keeps the name.
        for statement in reversed(tree.body):
            if isinstance(statement, ast.Assign | ast.AnnAssign) or getattr(statement, "name", "") in _MAKERS:
                lifter.visit(statement)
        self.numbers: Shape = {
            name: lifter.numbers[name] for name in sorted(lifter.numbers, key=lifter.places.__getitem__)
        }
        self.ties: dict[str, str] = {}
        """Maps a number's name to the name of another that it follows, because the two have to be equal."""
        code = [
            each for each in tree.body if isinstance(each, ast.ClassDef | ast.FunctionDef) and each.name not in _MAKERS
        ]
        self._read = {node.id for each in code for node in ast.walk(each) if isinstance(node, ast.Name)}
        self._code = compile(ast.fix_missing_locations(tree), file_name, "exec")

    def run(self, numbers: Shape) -> dict[str, Any]:
        """Runs the file with these values for its constants, and returns the names that it defines."""
        numbers = numbers | {each: numbers[leader] for each, leader in self.ties.items() if leader in numbers}
        names = {"__name__": "workbench_problem", "__file__": self._file_name, _TABLE: self.numbers | numbers}
        exec(self._code, names)
        return names

    def model_reads(self, numbers: Shape) -> bool:
        """Whether these values change a global that the model's own code may read."""
        before, after = self.run({}), self.run(numbers)
        plain = (int, float, tuple, list, dict)
        return any(isinstance(before.get(name), plain) and before[name] != after[name] for name in self._read)

    def build(self, numbers: Shape, device: str) -> model.Built:
        return model.build(lambda: self.run(numbers), device)


class _Lifter(ast.NodeTransformer):
    """Replaces each number that may be a size with a look-up in a table."""

    def __init__(self) -> None:
        self.numbers: Shape = {}
        self.places: dict[str, tuple[int, int]] = {}

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.value = self._named(node.value, node.targets[0])
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self._named(node.value, node.target)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        node.func, node.args = self.visit(node.func), [self._unnamed(each) for each in node.args]
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = node.value and self._unnamed(node.value)
        return node

    def _named(self, value: ast.expr, target: ast.expr) -> ast.expr:
        if isinstance(target, ast.Name) and (number := _whole_number(value)):
            name = target.id
            while name in self.numbers:
                name += "_"
            return self._lift(value, name, number)
        if isinstance(value, ast.Tuple | ast.List):
            numbered = [ast.Name(f"{getattr(target, 'id', 'size')}_{place}") for place in range(len(value.elts))]
            targets = getattr(target, "elts", [])
            targets = targets if len(targets) == len(numbered) else numbered
            value.elts = [self._named(*pair) for pair in zip(value.elts, targets, strict=True)]
            return value
        return self.visit(value)

    def _unnamed(self, value: ast.expr) -> ast.expr:
        """Replaces literals that have no name. Equal ones share a table entry, since they often have to match."""
        if (number := _whole_number(value)) > LARGEST_SETTING:
            return self._lift(value, f"size_{number}", number)
        if isinstance(value, ast.Tuple | ast.List):
            value.elts = [self._unnamed(each) for each in value.elts]
            return value
        return self.visit(value)

    def _lift(self, value: ast.expr, name: str, number: int) -> ast.expr:
        self.numbers[name], self.places[name] = number, (value.lineno, value.col_offset)
        return ast.copy_location(ast.Subscript(ast.Name(_TABLE, ast.Load()), ast.Constant(name), ast.Load()), value)


def _whole_number(node: ast.expr) -> int:
    """Returns the value of an expression such as `2048 * 2`, or 0 if it is not a positive whole number."""
    if not all(isinstance(each, ast.Constant | ast.BinOp | ast.operator) for each in ast.walk(node)):
        return 0
    value = eval(compile(ast.Expression(node), "", "eval"))
    return max(value, 0) if type(value) is int else 0
