"""Writes a model's package, imports it from its own files, and puts it in place without losing an edit."""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout

from workbench import catalog
from workbench.errors import UserError
from workbench.optimizing.observing import Observation
from workbench.optimizing.regions import Region
from workbench.optimizing.results import Optimization
from workbench.packaging.package import check_package_name, function_name
from workbench.packaging.relocation import relocate
from workbench.packaging.runtime import interpreter
from workbench.packaging.winner import Winner
from workbench.pages import markdown
from workbench.records import AUTOTUNE
from workbench.runs.writer import check_writable, write_file
from workbench.templates import environment
from workbench.text import read_source

_HERE, _SPEC, _DRAFT = Path(__file__).parent, "model.json", ".workbench-draft"
_FORWARD = "# A site returns a kernel's results, or None. Then the model's own statements run.\n"


def _render(template: str, **values: Any) -> str:
    filters = {"text": markdown.escaped, "prose": markdown.prose}
    return environment([_HERE / "templates"], **filters).get_template(f"{template}.j2").render(**values)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class ModelPackage:
    def __init__(self, folder: Path) -> None:
        self.folder, self.module = folder, re.sub(r"[-. ]", "_", folder.resolve().name)
        try:
            check_package_name(self.module)
        except UserError as error:
            raise UserError(
                str(error).replace("--name my_kernel", "my_kernels").replace("--name", "--package")
            ) from None
        self.home, self.draft = folder / self.module, folder / _DRAFT / self.module

    @property
    def exists(self) -> bool:
        return (self.home / _SPEC).is_file()

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Raises UserError unless the folder is new, empty, or holds an earlier package that nobody has edited."""
        folder, is_new = self.folder, not self.folder.exists()
        is_ours = self.exists or self.draft.parent.is_dir()
        if not (is_new or is_ours) and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} is not an empty folder, and is left as it is. Give a new folder as --package.")
        if edited := self.edited():
            raise UserError(
                f"{edited[0]} has been edited or added, and would be lost. Give --check to verify the package as it "
                "is, or another --package."
            )
        check_writable(folder)
        self.draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.draft.parent / "lock").acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another workbench process is writing to {folder}. Wait for it, or stop it.") from None
        with lock:
            try:
                yield
            finally:
                shutil.rmtree(self.draft.parent, ignore_errors=True)
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()

    def edited(self) -> list[Path]:
        if not self.exists:
            return []
        try:
            hashes = json.loads(read_source(self.home / _SPEC, "JSON"))["files"]
        except (ValueError, KeyError, TypeError):
            return [self.home / _SPEC]
        found = {name: self.home / name for name in catalog.python_files(self.home)}
        return [path for name, path in found.items() if hashes.get(name) != _hash(read_source(path))]

    def kernel_of(self, region: Region) -> Path:
        return self.home / "kernels" / f"{function_name(region.name)}.py"

    def write_draft(self, observation: Observation, winners: dict[Region, Winner], model: str) -> None:
        spec, forwards = observation.patches(list(winners))
        files = {f"forwards/{name}": _FORWARD + text for name, text in forwards.items()}
        files |= {f"runtime/{path.name}": read_source(path) for path in sorted((_HERE / "runtime").glob("*.py"))}
        files["runtime/interpreter.py"] = read_source(Path(interpreter.__file__))
        homes = {interpreter.__name__: "runtime.interpreter"}
        files["runtime/kernels.py"] = relocate(files["runtime/kernels.py"], "runtime/kernels.py", homes)
        files |= {"__init__.py": _render("__init__.py", model=model), "kernels/__init__.py": ""}
        kernels = []
        for region, winner in winners.items():
            name, source = function_name(region.name), winner.run.kernel(winner.round) or ""
            files[f"kernels/{name}.py"] = relocate(source, f"kernels/{name}.py", {})
            kernels.append(kernel_spec(region, winner) | {"file": name})
        spec |= {"kernels": kernels, "files": {name: _hash(text) for name, text in files.items()}}
        shutil.rmtree(self.draft, ignore_errors=True)
        for name, text in (files | {_SPEC: _compact(spec)}).items():
            write_file(self.draft / name, text)

    def publish(self, result: Optimization) -> None:
        """Moves the draft into place. A kill between the two renames leaves no package, and the next run writes it."""
        links = [
            f"[{markdown.escaped(each.name)}]({quote(os.path.relpath(Path(each.run, 'README.md'), self.folder))})"
            if each.run
            else markdown.escaped(each.name)
            for each in result.regions
        ]
        tables = markdown.markdown_table(result.regions_table(), links), markdown.markdown_table(result.step_table())
        write_file(self.folder / "README.md", _render("README.md", result=result, regions=tables[0], step=tables[1]))
        if not (self.folder / "pyproject.toml").exists():
            write_file(self.folder / "pyproject.toml", _render("pyproject.toml", module=self.module))
        shutil.rmtree(old := self.draft.with_name(".old"), ignore_errors=True)
        if self.home.exists():
            self.home.rename(old)
        self.draft.rename(self.home)


def kernel_spec(region: Region, winner: Winner) -> dict[str, Any]:
    configs = [
        {"sizes": each.sizes[0], "config": {key: value for key, value in each.config.items() if key != AUTOTUNE}}
        for each in winner.result.shapes
    ]
    return region.spec | {"configs": configs, "allocator": "make_tensor_descriptor" in winner.source}


def _compact(spec: dict[str, Any]) -> str:
    """Returns indented JSON in which a list of plain values stays on one line."""
    text = json.dumps(spec, indent=2)
    return re.sub(r"\[\n[^][{}]*\]", lambda found: re.sub(r"\n *", "", found[0].replace(",\n", ", \n")), text) + "\n"


@contextlib.contextmanager
def imported(home: Path) -> Iterator[ModuleType]:
    """Imports a package under a name of its own, so that no installed or earlier copy is taken for it."""
    name, wrote = f"_package_{secrets.token_hex(4)}", sys.dont_write_bytecode
    spec = importlib.util.spec_from_file_location(name, home / "__init__.py")
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.dont_write_bytecode = True
    try:
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            raise UserError(
                f"{home} does not import: {type(error).__name__}: {error}. Restore it, or remove it."
            ) from None
        yield module
    finally:
        sys.dont_write_bytecode = wrote
        for each in [each for each in sys.modules if each.partition(".")[0] == name]:
            del sys.modules[each]
