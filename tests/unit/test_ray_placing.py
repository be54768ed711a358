"""What is asked of a cluster with GPUs, or one that fails to let us in. Ray is a stand-in here, and never starts."""

from types import SimpleNamespace

import pytest

ray_relay = pytest.importorskip("workbench.cluster.ray_relay", reason="Ray is not installed")

H100 = {"GPU": 2, "CPU": 64, "accelerator_type:H100": 1}
A100 = {"GPU": 4, "CPU": 12, "accelerator_type:A100": 1}
HEAD = {"CPU": 4}
BUSY = ConnectionAbortedError(
    'From the server:\nTraceback:\n  File "proxier.py"\n    raise\nRuntimeError: It failed.\n'
)


@pytest.fixture
def place(monkeypatch):
    monkeypatch.setattr(ray_relay, "time", SimpleNamespace(sleep=lambda seconds: None))

    def place(nodes, kind=None, on_gpu=None, aside=0, failures=(), address="ray://head:10001"):
        failures = list(failures)

        def init(**_):
            if failures:
                raise failures.pop(0)

        def options(num_cpus, num_gpus, accelerator_type, **_):
            return SimpleNamespace(remote=lambda *_: (num_cpus, num_gpus, accelerator_type))

        listed = [{"Alive": True, "Resources": each} for each in nodes] + [{"Alive": False, "Resources": H100}]
        ray = SimpleNamespace(
            init=init, shutdown=lambda: None, nodes=lambda: listed, remote=lambda _: SimpleNamespace(options=options)
        )
        monkeypatch.setattr(ray_relay, "ray", ray)
        return ray_relay._place(address, kind, kind, on_gpu, aside)

    return place


def test_a_job_takes_one_gpu_of_the_runs_kind_and_its_share_of_the_cores(place):
    assert place([HEAD]) == (1, 0, None)
    assert place([HEAD, H100, A100]) == (3, 1, None)
    assert place([HEAD, H100, A100], "h100") == (8, 1, "H100")
    assert place([HEAD, H100], "h100", on_gpu=False) == (1, 0, None)
    assert place([HEAD], "h100", on_gpu=True) == (1, 1, None)  # It waits for a node to come back.
    assert place([H100, A100], "h100", on_gpu=True, aside=2) == "No other GPU is left in the cluster."


def test_a_client_port_that_fails_at_random_is_tried_again(place):
    assert place([HEAD], failures=[BUSY, BUSY]) == (1, 0, None)
    assert "From the server: RuntimeError: It failed. Check" in place([HEAD], failures=[BUSY] * ray_relay.CLIENT_TRIES)
    assert "wrong token" in place([HEAD], failures=[ConnectionError("wrong token")], address="head:6379")
