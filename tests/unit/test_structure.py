"""Properties of the code's layout that import-linter does not hold."""

import ast
from collections import Counter

import networkx
import pytest
from support import ROOT

from workbench.languages import registry
from workbench.problems import formats, locate, task_format
from workbench.problems.load import load_file


def test_no_module_imports_itself_in_a_circle():
    imports = pytest.importorskip("grimp").build_graph("workbench", cache_dir=None)
    graph = networkx.DiGraph({module: imports.find_modules_directly_imported_by(module) for module in imports.modules})
    assert len(graph) > 200 and list(networkx.simple_cycles(graph)) == []


def test_one_class_name_means_one_thing():
    """An export's runtime has a Problem of its own, in place of the one that its problem file imported."""
    files = [file for file in ROOT.glob("workbench/**/*.py") if file.parent.name != "runtime"]
    bodies = (ast.parse(file.read_text()).body for file in files)
    names = Counter(node.name for body in bodies for node in body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("source", "language"),
    [
        ('"""A port of the CudaKernel beside it."""\nimport triton  # Not a CudaKernel.\n', "triton"),
        ("from workbench import CudaKernel as Kernel\n", "cuda"),
        ("import workbench\nkernel = workbench.CudaKernel(\n", "cuda"),
    ],
)
def test_a_language_is_known_by_the_code_and_not_by_its_comments(source, language, tmp_path):
    (tmp_path / "kernel.py").write_text(source)
    assert registry.language_of(tmp_path / "kernel.py") == language


def test_a_new_task_format_is_a_folder_and_edits_no_other_file(tmp_path, monkeypatch):
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain" / "__init__.py").write_text(
        "import workbench\nfrom workbench.problems.task_format import TaskFormat\n"
        "class Plain(TaskFormat):\n"
        "    title, pattern, solution_name = 'Plain', b'def example', 'op'\n"
        "    def recognises(self, names): return {'op', 'example'} <= names\n"
        "    def load(self, source, file):\n"
        "        exec(source, names := {})\n"
        "        return workbench.Problem(reference=names['op'], inputs=names['example'], shapes=[{'n': 8}])\n"
        "FORMAT = Plain()\n"
    )
    task = tmp_path / "task.py"
    task.write_text("def op(x): return 2 * x\ndef example(n, dtype, device): return n\n")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    monkeypatch.setattr(task_format, "discover", task_format.discover.__wrapped__)
    assert locate.problems_in(tmp_path) == [task] and load_file(locate.locate(task)).reference(4) == 8
