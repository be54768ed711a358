"""Rewrites the module that Inductor generates as plain Triton kernels and the statements that launch them."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.inductor import library
from workbench.inductor.layout import Names
from workbench.inductor.private import HELPERS_FILE

MAX_WRITTEN_OUT_ELEMENTS = 256
_CONSTANT = """@functools.cache
def _constant(values, dtype, device):
    return torch.tensor(values, dtype=dtype, device=device)"""
_HOST_FUNCTIONS = (
    "min",
    "max",
    "abs",
    "int",
    "float",
    "round",
    "math.",
    "torch.empty_strided",
    "_view",
    "_launch",
    "_laid_out",
)
_BOOKKEEPING = re.compile(r"\bargs\b|get_raw_stream|^assert_|^s\d+ = |^\w+ = \w+\.(size|stride)\(\)$")
_STRIDED_REDUCTION = re.compile(r"tl\.load\((?=.*r0_\d).*[( ]x\d+ \+")


@dataclass
class Converted:
    """Collects the converted kernels of one operator's forward and backward passes."""

    names: Names
    may_call_pytorch: bool
    functions: dict[str, str] = field(default_factory=dict)
    """The source of each kernel and of each helper that it calls, by name."""
    parameters: set[str] = field(default_factory=set)
    """The keys of SPACE that the launches use."""
    has_kernels: bool = False
    _by_code: dict[str, str] = field(default_factory=dict)

    def add(
        self, source: str, constants: dict[str, Any], renames: dict[str, str], table: str, slots: list[str], wide: bool
    ) -> list[str]:
        """Converts a module and returns its launcher's body. Raises ValueError if some work is not in Triton.

        `table` is Inductor's name for the table of scalars, `slots` the code for each, and `wide` asks for float64.
        """
        module = ast.parse(source)
        call = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call")
        kernels = {
            ast.unparse(node.targets[0]): ast.literal_eval(node.value.args[1])
            for node in module.body
            if isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Call)
            and ast.unparse(node.value.func) == "async_compile.triton"
        }
        host, body = _Host(renames, constants, self), []
        numels: dict[str, ast.expr] = {}
        for statement in call.body:
            code = ast.unparse(statement)
            if found := re.match(r"assert_size_stride\((buf\d+), ", code):
                layout = ", ".join(map(ast.unparse, statement.value.args[:3]))  # type: ignore[attr-defined]
                statement = ast.parse(f"{found[1]} = _laid_out({layout})").body[0]
            elif isinstance(statement, ast.Delete) or _BOOKKEEPING.search(code):
                continue
            if isinstance(statement, ast.Assign) and code.startswith("triton_"):
                numels[ast.unparse(statement.targets[0])] = statement.value
                continue
            if launch := re.match(r"(\w+)\.run\(", code):
                if launch[1] not in kernels:
                    raise ValueError("this version of it writes code in a form that the workbench cannot read")
                given = [numels.get(ast.unparse(each), each) for each in statement.value.args]  # type: ignore[attr-defined]
                statement = ast.parse(self._launch(kernels[launch[1]], given, table, slots, wide)).body[0]
            body.append(ast.unparse(host.visit(statement)))
        self.has_kernels |= bool(kernels)
        if not kernels and not host.calls_pytorch:
            raise ValueError("the reference only takes views, and needs no kernel")
        return body

    def _launch(self, source: str, given: list[ast.expr], table: str, slots: list[str], wide: bool) -> str:
        *helpers, kernel = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
        if "'grid_type': 'Grid1D'" not in source:
            raise ValueError("its kernel needs Inductor's own launcher")
        arguments = {each.arg: ast.unparse(value) for each, value in zip(kernel.args.args, given, strict=False)}
        sizes = [name for name in arguments if re.fullmatch(r"ks\d+", name)]
        _drop_unused(kernel)
        body = "\n".join(map(ast.unparse, kernel.body))
        # Inductor wrote 64-bit indices, which are correct at any size but slow. INDEX lets the launcher choose.
        body = re.sub(r"(tl\.program_id\(0\)|tl\.arange\(0, \w+\)(\[[^]]*\])?)\.to\(tl\.int64\)", r"\1.to(INDEX)", body)
        body = "".join(f"{name} = tl.cast({name}, INDEX)\n" for name in sizes) + body
        scalars: dict[str, str] = {}
        for pointer in [name for name, value in arguments.items() if value == table]:
            del arguments[pointer]
            body = re.sub(rf"tl\.load\({pointer} \+ (\d+)\)", r"scalar\1", body)
            if re.search(rf"\b{pointer}\b", body):
                raise ValueError("its kernel reads a number in an unknown way")
            kind = "tl.float64" if wide else "tl.float32"
            used = sorted({int(slot) for slot in re.findall(r"\bscalar(\d+)", body)})
            scalars |= {f"scalar{slot}: {kind}": f"float({slots[slot]})" for slot in used}
        numels = {name: arguments.pop(name) for name in ("xnumel", "r0_numel") if name in arguments}
        constants = [each.arg for each in kernel.args.args[len(given) :]] + ["INDEX"]
        name = self.names.take(re.sub(r"^triton_\w+?_fused_?|_?\d+$", "", kernel.name)[:48].strip("_") + "_kernel")
        for helper in helpers:
            own = self.names.take(f"_{name}_combine")
            body = re.sub(rf"\b{helper.name}\b", own, body)
            helper.name = own
            self._define(helper)
        signature = ", ".join([*arguments, *scalars, *numels, *(f"{each}: tl.constexpr" for each in constants)])
        options = f"(do_not_specialize={sizes})" if sizes else ""
        definition = ast.parse(f"@triton.jit{options}\ndef {name}({signature}): ...").body[0]
        assert isinstance(definition, ast.FunctionDef)
        definition.body = ast.parse(body).body
        # The layers of a deep model, and the trips of an unrolled loop, often get the same kernel.
        first = self._by_code.setdefault(signature + body, name)
        if first == name:
            self._define(definition)
        rows = [] if len(numels) == 1 else ["COLUMNS" if _STRIDED_REDUCTION.search(body) else "ROWS"]
        self.parameters.update(rows)
        values = ", ".join([*arguments.values(), *scalars.values()])
        return f"_launch({first}, [{values}], {', '.join(['BLOCK', 'num_warps', *numels.values(), *rows])})"

    def _define(self, function: ast.FunctionDef) -> None:
        """Adds a function after copies of the PyTorch helpers it calls, so that any PyTorch version runs the file."""
        code = ast.unparse(function)
        for name in re.findall(r"\btriton_helpers\.(\w+)", code):
            self._copy_helper(name, {each.name: each for each in _helpers()})
        self.functions[function.name] = re.sub(r"\btriton_helpers\.", "", code).replace("tl_math.", "tl.math.")

    def _copy_helper(self, name: str, helpers: dict[str, ast.FunctionDef]) -> None:
        if name in self.functions:
            return
        if name not in helpers or "triton.jit" not in map(ast.unparse, helpers[name].decorator_list):
            raise ValueError(f"its kernel needs `{name}` from Inductor's run time")
        function = helpers.pop(name)
        for node in ast.walk(function):
            if isinstance(node, ast.Name) and node.id in helpers:
                self._copy_helper(node.id, helpers)
        self.functions[name] = re.sub(r"(?<![\w.])math\.", "tl.math.", ast.unparse(function))


def _helpers() -> list[ast.FunctionDef]:
    return [node for node in ast.parse(Path(HELPERS_FILE).read_text("utf-8")).body if isinstance(node, ast.FunctionDef)]


def _drop_unused(kernel: ast.FunctionDef) -> None:
    """Removes the aliases that Inductor defines for its reduction indices, where the kernel does not use them."""
    read = {node.id for node in ast.walk(kernel) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    unused = {"rnumel", "RBLOCK", "rbase", "roffset", "rindex"} - read
    for node in ast.walk(kernel):
        if isinstance(node, ast.FunctionDef | ast.For):
            node.body = [each for each in node.body if re.split(r"\W", ast.unparse(each))[0] not in unused]


class _Host(ast.NodeTransformer):
    def __init__(self, renames: dict[str, str], constants: dict[str, Any], converted: Converted) -> None:
        self._renames, self._constants, self._converted = renames, constants, converted
        self.calls_pytorch = False

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if (constant := self._constants.get(node.id)) is None:
            return ast.Name(self._renames.get(node.id, node.id))
        if constant.numel() > MAX_WRITTEN_OUT_ELEMENTS or not constant.is_contiguous() or not constant.isfinite().all():
            raise ValueError("the reference holds a tensor that is not among its arguments")
        self._converted.functions["_constant"] = _CONSTANT
        return ast.Name(
            f"_constant({tuple(constant.flatten().tolist())}, {constant.dtype}, device).view({list(constant.shape)})"
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = ast.unparse(node.func)
        if name == "empty_strided_cpu":
            keywords = [ast.keyword("dtype", node.args[2]), ast.keyword("device", ast.Name("device"))]
            node = ast.Call(ast.Name("torch.empty_strided"), node.args[:2], keywords)
        elif name == "reinterpret_tensor":
            node.func = ast.Name("_view")
        elif name == "device":
            return ast.Name("device")
        elif not name.startswith(_HOST_FUNCTIONS):
            operator = re.sub(r"^(extern_kernels|torch\.ops\.\w+|aten|buf\d+|arg\w+)\.|\.default$", "", name)
            if not self._converted.may_call_pytorch:
                raise ValueError(f"it leaves `{operator}` to PyTorch")
            self.calls_pytorch = True
            if name.startswith("torch.ops.workbench."):
                self._converted.functions[f"_{operator}"] = library.SOURCES[operator]
                node.func = ast.Name(f"_{operator}")
            elif name.startswith(("extern_kernels.", "aten.")):
                node.func = ast.Name(
                    name.replace("extern_kernels.", "torch.") if name[0] == "e" else f"torch.ops.{name}"
                )
        return self.generic_visit(node)
