"""Plants faults in the synchronisation of the shipped Gluon and tensor-core kernels, and counts how many are caught.

    python benchmarks/protocol_mutants.py [PROBLEM ...]

Exits 1 if a mutant survives the judge and equivalent_mutants.toml does not say why it is no fault.
"""

import ast
import re
import sys
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from mutants import replaced

from workbench.evaluation.evaluator import Evaluator
from workbench.languages import registry
from workbench.problems import locate

STATEMENTS = re.compile(r"mbarrier\.(wait|arrive|expect)|store_wait|fence_async_shared|_release|_take")
IN_CUDA = {
    "dropped": [(r"__syncthreads\(\);", ""), (r'asm volatile\("cp.async.(commit|wait)_group.*;', "")],
    "count": [(r"STAGES - 2", "STAGES - 1"), (r"step < STAGES - 1", "step < STAGES - 2")],
    "slot": [(r"step % STAGES", "0"), (r"step \+ STAGES - 1", "step + STAGES")],
}


def _faults(node: ast.AST) -> Iterator[tuple[str, ast.AST, str]]:
    """Each kind of fault that fits, the node that it changes, and the new text."""
    if (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Call)
        and STATEMENTS.search(ast.unparse(node.value.func))
    ):
        yield "dropped", node, "pass"
    if not (isinstance(node, ast.Call) and node.args):
        return
    name, first, last = ast.unparse(node.func), node.args[0], node.args[-1]
    if name == "mbarrier.wait":
        yield from (("phase", last, text) for text in ("0", f"1 - ({ast.unparse(last)})"))
    elif name == "mbarrier.expect":
        yield "count", last, f"({ast.unparse(last)}) // 2"
    elif name.endswith(("warpgroup_mma_wait", "store_wait")):
        yield "count", first, f"{ast.unparse(first)} + 1"
    elif name == "_barriers" and len(node.args) == 2:
        yield "count", last, f"3 - {ast.unparse(last)}"
    elif name.endswith(".index") and not isinstance(first, ast.Constant):
        yield "slot", first, "0"


def mutants(kernel: Path) -> Iterator[tuple[str, str, str]]:
    """The kind, the change in words, and the source of each."""
    source = kernel.read_text()
    lines = source.splitlines()
    if registry.language_of(kernel) == "gluon":
        for kind, node, text in (each for part in ast.walk(ast.parse(source)) for each in _faults(part)):
            line, mutant = replaced(source, node, text)
            before, own = (lines[node.lineno - back].partition("  #")[0].strip() for back in (2, 1))
            yield (
                kind,
                f"no {own} after {before}" if kind == "dropped" else f"{line.partition('  #')[0]} after {before}",
                mutant,
            )
    elif "mma" in source and registry.language_of(kernel) == "cuda":
        for kind, (pattern, text) in ((kind, each) for kind, changes in IN_CUDA.items() for each in changes):
            for number, found in enumerate(re.finditer(pattern, source), 1):
                yield (
                    kind,
                    f"{kernel.stem}: {found[0]} number {number}",
                    source[: found.start()] + text + source[found.end() :],
                )


def main(names: list[str]) -> int:
    equivalent = tomllib.loads(Path(__file__).with_name("equivalent_mutants.toml").read_text())
    counts: dict[str, Counter] = {}
    for name in names or ("matmul", "attention"):
        seen = set()
        with Evaluator(name, timeout_s=300) as evaluator:
            for path in registry.kernels_of(locate.locate(name))[::-1]:
                for kind, line, source in mutants(path):
                    if line in seen:  # Variants share most of their lines.
                        continue
                    seen.add(line)
                    verdict, harmless = evaluator.check(source).verdict, line in equivalent.get(name, {})
                    survived = verdict in ("pass", "unverified", "error")
                    counts.setdefault(kind, Counter()).update(
                        mutants=1, equivalent=harmless, unexplained=survived != harmless
                    )
                    counts[kind][verdict] += 1
                    if survived != harmless:
                        print(f"{verdict}: {name}/{path.name}: {line}", flush=True)
    counts["all"] = sum(counts.values(), Counter())
    for kind, count in counts.items():
        print(f"{kind:8}", ", ".join(f"{number} {what}" for what, number in count.items() if number))
    return int(counts["all"]["unexplained"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
