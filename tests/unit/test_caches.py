import os
import time

import pytest

from workbench import caches
from workbench.errors import UserError
from workbench.harness.fork_server import child_environment


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    return tmp_path / "workbench"


def entry(path, age_s):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(1000))
    os.utime(path, (time.time() - age_s,) * 2)
    return path


def test_the_longest_unused_go_first_and_what_may_be_in_use_stays(root, monkeypatch):
    ages = {"triton/a/k.cubin": 9000, "cuda/b.so": 8000, "inductor/c/d/e.py": 7000, "triton/f/k.cubin": 1}
    files = [entry(root / name, age_s) for name, age_s in ages.items()]
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0.0000025")
    caches.cut_back()
    assert [each.exists() for each in files] == [False, False, True, True] and not (root / "triton" / "a").exists()
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0")
    caches.cut_back()
    assert files[2].exists()  # They were measured a moment ago.
    (root / "last-measured").unlink()
    caches.cut_back()
    assert [each.exists() for each in files[2:]] == [False, True]
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "2 GB")
    with pytest.raises(UserError, match="number of gigabytes"):
        caches.cut_back()


def test_workers_compile_into_the_cache_folder_unless_the_user_names_another(root, monkeypatch):
    assert child_environment()["TRITON_CACHE_DIR"] == str(root / "triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/mine")
    assert child_environment()["TRITON_CACHE_DIR"] == "/mine"


def test_without_a_home_to_write_to_a_temporary_folder_serves(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/nothing")
    assert entry(caches.root() / "cuda" / "a.so", 0).exists()
