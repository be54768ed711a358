"""Properties of the code's layout that import-linter does not hold."""

import ast
from collections import Counter

import networkx
import pytest
from support import ROOT

from workbench.languages import registry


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
