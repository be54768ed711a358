"""Runs the cluster of `--ray local` until standard input closes. It contacts nothing beyond loopback."""

import json
import os
import secrets
import site
import sys
from pathlib import Path

from workbench import scratch


def confinement(home: Path) -> dict[str, str]:
    """Returns the environment variables that stop Ray 2.61 from contacting anything beyond this machine."""
    # Without this file, its dashboard process asks the clouds' metadata addresses which cloud it is on.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # `ray start` sends a report even when statistics are off. This is not a URL, so nothing is sent.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        # On Linux too, this makes loopback the node's address, which is otherwise found by a route to 8.8.8.8.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # A token is needed because other users of the machine can reach loopback too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def main() -> None:
    sink = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Ray's sockets go into this folder, and a socket's path has at most 107 bytes.
    with scratch.Folder(Path("/tmp")) as folder:
        os.environ.update(environment := confinement(folder))
        import ray

        try:
            context = ray.init(
                address="local",
                include_dashboard=False,
                resources={"TPU": 0},  # Otherwise Ray may query Google's metadata address about a TPU.
                object_store_memory=2**27,
                _temp_dir=str(folder),
            )
            print(json.dumps({"address": context["gcs_address"], "environment": environment}), file=sink, flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
