"""Plants faults mechanically in the shipped Triton kernels, and counts how many the judge and allclose catch.

    python benchmarks/mutants.py [PROBLEM ...]

Exits 1 if a mutant survives the judge and equivalent_mutants.toml does not say why it is no fault.
"""

import ast
import copy
import re
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from workbench.evaluation.evaluator import Evaluator
from workbench.harness.child_process import Failed
from workbench.harness.requests import Call
from workbench.judge.cases import Case
from workbench.languages import registry
from workbench.languages.schedule import Schedule
from workbench.problems import locate

PROBLEMS = ("attention", "rmsnorm", "softmax")
"""Those whose harmless mutants have been gone through."""
OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
}
BOUNDS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
FUNCTIONS = {
    "maximum": "minimum",
    "minimum": "maximum",
    "max": "min",
    "sum": "max",
    "exp": "exp2",
    "exp2": "exp",
    "rsqrt": "sqrt",
}
ROUNDED = "({}).to(tl.bfloat16).to(tl.float32)"


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _faults(node: ast.AST, accumulators: set[ast.AST]) -> Iterator[tuple[str, ast.AST]]:
    """Each kind of fault that fits this node, and what takes the node's place."""
    changed = copy.deepcopy(node)
    if node in accumulators:
        yield "narrower accumulator", _expression(ROUNDED.format(ast.unparse(node)))
    match changed:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in OPERATORS:
            # Dividing integers would only be a type error.
            integral = isinstance(op, ast.Mult) and re.search(r"[A-Z]{4}|cols|seq|tiles|group", ast.unparse(node))
            changed.op = ast.Add() if integral else OPERATORS[type(op)]()
            yield "changed operator", changed
        case ast.Compare(ops=[op]) if type(op) in BOUNDS:
            changed.ops = [BOUNDS[type(op)]()]
            yield "off-by-one bound", changed
        case ast.Call(func=ast.Name(id="range"), args=[_, stop, *_]):
            changed.args[1] = _expression(f"{ast.unparse(stop)} - 1")
            yield "off-by-one bound", changed
        case ast.Call(func=ast.Name(id="float")):
            yield "changed constant", ast.Constant(-1e4)
        case ast.Constant(value=float() as value):
            yield "changed constant", ast.Constant(value * 10 or 1.0)
        case ast.Call(func=ast.Attribute(attr="where"), args=[_, kept, _]):
            yield "dropped mask", kept
        case ast.Call(func=ast.Attribute(attr=name)) if name in FUNCTIONS:
            changed.func.attr = FUNCTIONS[name]
            yield "changed operator", changed
        case ast.Call(keywords=keywords) if any(each.arg == "mask" for each in keywords):
            changed.keywords = [each for each in keywords if each.arg not in ("mask", "other")]
            yield "dropped mask", changed


def _accumulators(kernel: ast.FunctionDef) -> set[ast.AST]:
    """The new values of names that a loop updates from their old ones, with a sum or a product of matrices."""
    updates = [node for loop in ast.walk(kernel) if isinstance(loop, ast.For) for node in loop.body]
    return {
        node.value
        for node in updates
        if isinstance(node, ast.Assign)
        and re.search(rf"\b{re.escape(ast.unparse(node.targets[0]))}\b", ast.unparse(node.value))
        and re.search(r"\+|tl\.dot", ast.unparse(node.value))
        and isinstance(node.targets[0], ast.Name)
    }


def mutants(source: str) -> Iterator[tuple[str, str, str]]:
    """The kind, the change in words, and the source of each."""
    for kernel in (
        node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef) and node.decorator_list
    ):
        # `total += x` becomes an assignment, so that its whole new value can be narrowed.
        sums = [
            n
            for loop in ast.walk(kernel)
            if isinstance(loop, ast.For)
            for n in loop.body
            if isinstance(n, ast.AugAssign)
        ]
        accumulators = _accumulators(kernel)
        for node in ast.walk(kernel):
            faults = list(_faults(node, accumulators))
            if node in sums:
                name, value = ast.unparse(node.target), ast.unparse(node.value)
                faults.append(("narrower accumulator", ast.parse(f"{name} = " + ROUNDED.format(f"{name} + {value}"))))
            for kind, replacement in faults:
                text = ast.unparse(replacement) if isinstance(node, ast.stmt) else f"({ast.unparse(replacement)})"
                yield kind, *replaced(source, node, text)


def replaced(source: str, node: ast.AST, text: str) -> tuple[str, str]:
    """The changed line, and the whole source, with `text` in the place of a node."""
    lines = source.splitlines(keepends=True)
    head = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    tail = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
    return (head.rpartition("\n")[2] + text + tail.partition("\n")[0]).strip(), head + text + tail


def allclose_catches(evaluator: Evaluator, source: str) -> bool:
    """KernelBench's manner: one even shape, the problem's own values, five draws, and a tolerance of 0.01.

    Memory is benign, as it mostly is on a GPU: fresh tensors and undefined lanes are zero. A stray access counts as
    caught, though a GPU would usually let it pass.
    """
    shape = {
        axis: size if axis in evaluator.context.problem.fixed else min(size, 512 if size > 16 else 2)
        for axis, size in evaluator.context.problem.shapes[0].items()
    }
    schedule = Schedule(order="serial", undefined_byte=0, empty_byte=0)
    try:
        with (
            evaluator.context.processes(source, evaluator.timeout_s) as processes,
            processes.borrow("interpreter") as child,
        ):
            for draw in range(5):
                inputs = evaluator.context.oracle.answer(Case(tuple(shape.items()), draw=draw)).inputs
                (got,) = child.ask(Call(schedule=schedule), inputs)[1]
                if not torch.allclose(got, evaluator.context.problem.reference(*inputs), rtol=0.01, atol=0.01):
                    return True
    except Failed:
        return True
    return False


def main(names: list[str]) -> int:
    equivalent = tomllib.loads(Path(__file__).with_name("equivalent_mutants.toml").read_text())
    counts: dict[str, Counter] = {}
    for name in names or PROBLEMS:
        seen = set()
        with Evaluator(name, timeout_s=120) as evaluator:
            for path in registry.kernels_of(locate.locate(name)):
                if registry.language_of(path) == "gluon":  # protocol_mutants.py takes those.
                    continue
                for kind, line, source in mutants(path.read_text()):
                    if line in seen:  # Variants share most of their lines.
                        continue
                    seen.add(line)
                    verdict = evaluator.check(source).verdict
                    if verdict == "compile_error":  # No check is needed to find it.
                        continue
                    survived = verdict in ("pass", "unverified")
                    harmless = line in equivalent.get(name, {})
                    counts.setdefault(kind, Counter()).update(
                        mutants=1,
                        equivalent=harmless,
                        judge=not survived,
                        allclose=not harmless and allclose_catches(evaluator, source),
                        unexplained=survived != harmless,
                    )
                    if survived != harmless:
                        print(f"{verdict}: {name}/{path.name}: {kind}: {line}", flush=True)
    counts["all"] = sum(counts.values(), Counter())
    print(f"{'fault':22}{'mutants':>9}{'equivalent':>12}{'judge caught':>14}{'allclose caught':>17}")
    for kind, count in counts.items():
        print(f"{kind:22}{count['mutants']:9}{count['equivalent']:12}{count['judge']:14}{count['allclose']:17}")
    return int(counts["all"]["unexplained"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
