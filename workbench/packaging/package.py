"""Generates the files of an exported package, except its README."""

import functools
import inspect
import json
import keyword
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from workbench import bundle, records
from workbench.errors import UserError
from workbench.harness.fork_server import ForkServer
from workbench.judge.cases import Cases
from workbench.languages import registry
from workbench.languages.cuda.api import CudaKernel
from workbench.packaging import signature, size_limits
from workbench.packaging.relocation import imported_at_top, relocate
from workbench.packaging.runtime.operator import mode_name
from workbench.packaging.winner import Winner
from workbench.pages.markdown import escaped
from workbench.problems.problem import Problem
from workbench.runs.writer import files_of_the_problem
from workbench.templates import environment
from workbench.text import read_source

_HERE = Path(__file__).parent
_PUBLIC = {
    "workbench": "runtime.api",
    f"{Problem.__module__}.Problem": "runtime.problem.Problem",
    f"{CudaKernel.__module__}.CudaKernel": "runtime.api.CudaKernel",
}
_TAKEN = {"explain", "kernel", "measure", "operator", "problem", "reference", "runtime"}


def render(template: str, **values: Any) -> str:
    return environment([_HERE / "templates"], text=escaped).get_template(f"{template}.j2").render(**values)


def function_name(problem_name: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", problem_name.lower()).strip("_")
    usable = name.isidentifier() and not keyword.iskeyword(name) and name not in _TAKEN
    return name if usable else f"op_{name}".rstrip("_")


def check_package_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise UserError(f"{name!r} cannot name a Python package. Use letters, digits and _, as in --name my_kernel.")
    if name in sys.stdlib_module_names or name in ("aten", "cupy", "numpy", "prims", "tests", "torch", "triton"):
        raise UserError(f"A package named {name!r} would hide one that it needs. Choose another --name.")


class Package:
    def __init__(self, winner: Winner, problem: Problem, name: str | None, server: ForkServer) -> None:
        self.winner, self.problem, self._language = winner, problem, registry.languages()[winner.language]
        self.function = function_name(winner.run.info.problem)
        self.name = name or f"{self.function}_kernel"
        self._kernel, self._helpers = bundle.part(winner.source)
        self._helpers = (problem.task.recipe.modules if problem.task else {}) | self._helpers
        if problem.task and problem.task.is_own_form(self._kernel):
            raise UserError(
                "The best kernel is a solution in its task's own form, and a package needs a `run` that returns the "
                "results. Give the task's --format."
            )
        described, cases = signature.describe(problem), Cases(problem, seed=0)
        self.spec = {
            "package": self.name,
            "name": self.function,
            "language": winner.language,
            "allocator": "make_tensor_descriptor" in winner.source,
            **described,
            "overwrites": winner.result.overwrites,
            "spoils_saved": winner.result.spoils_saved,
            "limits": size_limits.limits_of(winner, cases, server),
            "floors": signature.noise_floors(cases, described["test_shapes"]),
        }

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """The variables that the package's Jinja templates use."""
        arguments = self.spec["arguments"]
        return {
            "package": self.name,
            "name": self.function,
            "language": self._language.title,
            "arguments": ", ".join(each["name"] for each in arguments),
            "parameters": ", ".join("=".join(filter(None, [each["name"], each.get("default")])) for each in arguments),
            "dependencies": self._dependencies(),
            "gpu": self.winner.run.info.gpu,
            "problem": self.problem,
            "spec": self.spec,
        }

    @property
    def lost_in_the_run(self) -> list[dict[str, Any]]:
        """The shapes and modes where a measured run's PyTorch baseline beat the kernel even without host overhead."""
        return [
            {"shape": each.shape, "sizes": each.sizes, "mode": mode_name(compiled, self.problem.backward)}
            | {"speedup": baseline.time_us / each.time_us}
            for each in self.winner.result.shapes
            for compiled, baseline in (
                (False, each.baselines.get("eager")),
                (True, each.baselines.get("torch.compile")),
            )
            if baseline and baseline.time_us < each.time_us
        ]

    def files(self) -> dict[str, str]:
        """Returns the text of each file, by its path in the export."""
        inside = {
            "__init__.py": render("__init__.py", **self.values),
            "measure.py": render("measure.py", **self.values),
            **self._kernel_files(),
            "operator.json": json.dumps(self.spec, indent=1) + "\n",
            "measured.json": json.dumps({"run": self.lost_in_the_run, "gpus": {}}, indent=1) + "\n",
            **self._problem_files(),
            **self._runtime_files(),
        }
        tests = ["test_operator.py", *self._language.export_tests]
        return {
            "pyproject.toml": render("pyproject.toml", **self.values),
            **{f"tests/{name}": render(name, **self.values) for name in tests},
            **{f"{self.name}/{path}": text for path, text in inside.items()},
        }

    def _kernel_files(self) -> dict[str, str]:
        """Returns kernel.py, and in kernel_imports/ the files beside it, or of its task, that it imports."""
        helpers = bundle.part(bundle.join(self._kernel, self._helpers.get))[1]
        homes = _PUBLIC | {top: f"kernel_imports.{top}" for top in (re.split(r"[./]", path)[0] for path in helpers)}
        sources = {f"kernel_imports/{path}": text for path, text in helpers.items()} | {"kernel.py": self._kernel}
        sources |= {"kernel_imports/__init__.py": ""} if helpers else {}
        return {path: relocate(text, path, homes) for path, text in sources.items()}

    def _dependencies(self) -> list[str]:
        """Returns the package's requirements. A CUDA kernel needs Triton too, whose wheel holds the CUDA headers."""
        sources = [*self._kernel_files().values(), *self._problem_files().values()]
        modules = {name for source in sources for name in imported_at_top(source)}
        modules |= set(self._language.export_dependencies)
        modules -= {"torch", "triton", "workbench", *sys.stdlib_module_names}
        installed = metadata.packages_distributions() if modules else {}
        return ["torch>=2.11", "triton>=3.6", *sorted({installed[name][0] for name in modules if name in installed})]

    def _problem_files(self) -> dict[str, str]:
        root = self.winner.run.folder / "problem"
        sources = {name: read_source(root / name) for name in files_of_the_problem(self.winner.run)}
        helpers = {re.split(r"[./]", path)[0] for path in sources} - {"problem"}
        homes = _PUBLIC | {helper: f"problem.{helper}" for helper in helpers}
        files = {path: relocate(text, f"problem/{path}", homes) for path, text in sources.items()}
        if self.problem.task:
            files |= {
                "original.py": files["problem.py"],
                "problem.py": self.problem.task.exported_problem(self.problem),
            }
        return {f"problem/{path}": text for path, text in ({"__init__.py": ""} | files).items()}

    def _runtime_files(self) -> dict[str, str]:
        """Returns the export's runtime, with the very modules that ran the kernel when it was judged."""
        files = {f"runtime/{path.name}": read_source(path) for path in (_HERE / "runtime").glob("*.py")}
        name, task = self.winner.language, self.problem.task
        carried = dict.fromkeys(self._language.carried_modules(), name)
        carried |= dict.fromkeys(task.carried_modules(), task.recipe.format) if task else {}
        homes = {each.__name__: f"runtime.{to}.{each.__name__.rpartition('.')[2]}" for each, to in carried.items()}
        has_cuda = CudaKernel.__module__ in homes
        files["runtime/api.py"] = (
            '"""What the problem and the kernel imported from the workbench."""\n\n'
            + ("from .cuda.api import CudaKernel as CudaKernel\n" if has_cuda else "")
            + "from .problem import Problem as Problem\n"
        )
        homes[f"{records.__name__}.Shape"] = "runtime.problem.Shape"
        for module, folder in carried.items():
            path = homes[module.__name__].replace(".", "/") + ".py"
            files[path] = relocate(read_source(Path(inspect.getfile(module))), path, homes)
            files[f"runtime/{folder}/__init__.py"] = ""
        own = Path(inspect.getfile(type(self._language))).parent
        return files | {f"runtime/{name}/{path}": read_source(own / path) for path in self._language.carried_files()}
