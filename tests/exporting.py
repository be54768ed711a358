"""Fixtures that export and install four packages, for the tests with a GPU and without."""

import subprocess
import sys
import sysconfig

import pytest
from model_servers import clean_environment
from sources import PRODUCT, product_problem
from support import FIXTURES, SOFTMAX

import workbench

EXPORTS = FIXTURES / "export"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, softmax):
    out = tmp_path_factory.mktemp("results")
    return lambda problem, start: workbench.tune(problem, start=start, rounds=0, out=out, server=softmax.server)


@pytest.fixture(scope="module")
def exports(tmp_path_factory, tuned):
    """The folder of the exports, which are also installed in its `site`."""
    folder = tmp_path_factory.mktemp("exports")
    product = product_problem(folder / "problems" / "product")
    (product / "start.py").write_text(PRODUCT)
    runs = {
        "quantise": tuned(EXPORTS / "quantise", None),
        "momentum": tuned(EXPORTS / "momentum", None),
        "product": tuned(product, None),
        "softmax": tuned(SOFTMAX, FIXTURES / "cuda" / "softmax.py"),
    }
    paths = [workbench.export(run, folder / name, measure=False).path for name, run in runs.items()]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "-t", folder / "site", *paths], check=True)
    sys.path.append(str(folder / "site"))
    yield folder
    sys.path.remove(str(folder / "site"))


def run_their_tests(exports, **variables):
    """-S leaves out the link to this checkout, and the first statement an installed workbench."""
    script = "import sys; sys.modules['workbench'] = None; import pytest; sys.exit(pytest.main())"
    options = ["-v", "-rs", "--import-mode=importlib", "-c", "/dev/null", "--rootdir=.", "-p", "no:cacheprovider"]
    path = ":".join([str(exports / "site"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    done = subprocess.run(
        [sys.executable, "-S", "-c", script, *options, *exports.glob("*/tests")],
        cwd=exports,
        env=clean_environment() | {"PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
