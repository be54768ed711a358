"""`python -m workbench`, which also runs from a checkout where nothing was installed."""

import sys
from importlib.util import find_spec

try:
    from workbench.cli.app import main
except ModuleNotFoundError:
    _NEEDED = (
        "torch",
        "triton",
        "cupy",
        "ml_dtypes",
        "pynvml",
        "pydantic",
        "typer",
        "rich",
        "jinja2",
        "psutil",
        "scipy",
    )
    print(
        f"error: {sys.executable} lacks {', '.join(name for name in _NEEDED if not find_spec(name)) or 'a package'}. "
        "Run `make install`, or without a network see docs/gpu-check.md.",
        file=sys.stderr,
    )
    sys.exit(2)

main()
