"""--ray, on real clusters in a network namespace of their own."""

import ipaddress
import json
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest
import sealed_ray
from model_servers import ModelServer, isolate
from support import SOFTMAX, cli, environment, processes_marked

import workbench

SEALED = ["unshare", "--map-root-user", "--net", "--mount"]
pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")


def sealed(scenario, folder):
    if subprocess.run(["sh", "-c", '"$@"', "", *SEALED, "true"], capture_output=True).returncode:
        pytest.skip("Ray runs only in a network namespace, and none can be made here")
    command = [*SEALED, sys.executable, sealed_ray.__file__, scenario, folder]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=900)
    printed = "".join(path.read_text() for path in folder.glob("printed"))
    assert result.returncode == 0 and json.loads(result.stdout)["status"] == 0, result.stderr + printed
    assert processes_marked(str(folder)) == []
    return json.loads(result.stdout), printed, workbench.open_run("latest", folder / "results")


@pytest.mark.slow
def test_a_run_survives_the_loss_of_a_node_with_the_verdicts_of_a_run_without_ray(tmp_path, softmax, monkeypatch):
    found, printed, run = sealed("two_nodes", tmp_path)
    assert printed.count("A worker was lost") == 1 and "No GPU on the cluster" in printed
    assert (found["keys"], found["unroutable"]) == (1, 0)  # The one is the workbench itself.
    assert "127.0.0.1:6379" not in "".join(path.read_text() for path in run.folder.rglob("*.*"))

    isolate(monkeypatch)
    with ModelServer(sealed_ray.SCRIPT) as server:
        agent = {"agent": "openai:scripted", "base_url": server.url, "turns": 1}
        plain = workbench.tune(SOFTMAX, rounds=4, out=tmp_path / "plain", server=softmax.server, **agent)
    assert [each.outcome for each in run.rounds] == ["pass", "wrong", "pass", "pass", "compile_error"]
    assert [run.evaluation(number) for number in range(5)] == [plain.evaluation(number) for number in range(5)]


@pytest.mark.slow
def test_a_local_cluster_keeps_to_loopback_and_leaves_nothing_behind(tmp_path):
    found, _, run = sealed("local", tmp_path)
    assert (found["keys"], found["unroutable"], [each.outcome for each in run.rounds]) == (1, 0, ["pass", "wrong"])
    assert all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in found["listening"])


def test_an_address_that_leads_nowhere_is_refused_before_ray_starts(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        for address, words in {closed: "Nothing answers at", "the lab": "HOST:PORT"}.items():
            result = cli("tune", SOFTMAX, "--ray", address, cwd=tmp_path)
            assert (result.returncode, words in result.stderr, list(tmp_path.iterdir())) == (2, True, [])
