"""A candidate and the files beside it, as one text and back."""

import random

from workbench import bundle


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def test_only_what_is_imported_is_taken(tmp_path):
    needed = {
        "ops/__init__.py": "from . import norm\n",
        "ops/norm.py": "def f():\n    import late\n",
        "late.py": "x = 1\n",
    }
    write(tmp_path, needed | {"main.py": "import torch, ops\n", "unused.py": "", "ops/other.py": ""})
    assert bundle.part(bundle.read(tmp_path / "main.py")) == ("import torch, ops\n", needed)
    assert bundle.read(tmp_path / "late.py") == "x = 1\n"


def test_written_files_read_back_as_the_same_text(tmp_path):
    chance = random.Random(0)
    names = ["a", "b", "kernel", "problem", "c"]
    for number in range(50):
        texts = {
            f"{name}.py": "".join(f"import {each}\n" for each in chance.sample(names, 1)) for name in [*names, "main"]
        }
        write(tmp_path / f"{number}", texts)
        source = bundle.read(tmp_path / f"{number}" / "main.py")
        write(tmp_path / f"run{number}", bundle.files("kernel.py", source))
        assert bundle.read(tmp_path / f"run{number}" / "kernel.py") == source
