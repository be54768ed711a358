"""Runs on real Ray clusters. Started by test_ray.py, and only ever in a network namespace that has just loopback.

    unshare --map-root-user --net --mount python tests/sealed_ray.py SCENARIO FOLDER

It prints one JSON object.
"""

import contextlib
import fcntl
import json
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from model_servers import ModelServer
from support import COMMAND, FAST, SOFTMAX, changed, environment, reply

from workbench import caches
from workbench.cluster.ray_head import confinement

KEY = "not-a-real-key-123"
SCRIPT = [
    reply("no maximum", changed(FAST, "x - tl.max(x, 0)", "x")),
    reply("one pass", FAST),
    reply("a note", FAST + "NOTE = 1\n"),
    reply("a typo", changed(FAST, "def run(x):", "def run(x)")),
]
# What keeps Ray on loopback also makes its command refuse a second node. Only the command is told otherwise.
RAY_COMMAND = """
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""
RAY = [sys.executable, "-c", RAY_COMMAND, "start", "--block", "--num-cpus", "1"]
RAY += ["--object-store-memory", str(2**27), "--resources", '{"TPU": 0}']


def unroutable():
    """How often anything here has tried an address that loopback does not serve."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    ipv6 = Path("/proc/net/snmp6")
    more = dict(map(str.split, ipv6.read_text().splitlines())) if ipv6.exists() else {}
    return int(counts[names.index("OutNoRoutes")]) + int(more.get("Ip6OutNoRoutes", 0))


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex() if not name.startswith(("sit", "tunl", "ip6tnl"))] == ["lo"]
    with socket.socket() as attempt:
        attempt.connect_ex(("127.0.0.1", 9))
        assert unroutable() == 1  # Loopback is still down, which shows that the count works.
        fcntl.ioctl(attempt, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP


def family(process):
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def told(processes, question):
    for each in processes:
        with contextlib.suppress(psutil.Error):
            yield question(each)


def kill(process):
    list(told(family(process), psutil.Process.kill))


def wait_until(condition, process, log):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)


def is_evaluating(node):
    """Whether a fork server there has workers."""
    return any(told(family(node), lambda each: "workbench.harness.fork_server_main" in each.parent().cmdline()))


def start_tuning(folder, server, *arguments, **variables):
    problem = shutil.copytree(SOFTMAX, folder / "softmax")
    command = [*COMMAND, "tune", problem, "--agent", "openai:scripted", "--base-url", server.url, *arguments, "--json"]
    command += ["--turns", "1"]
    with (folder / "printed").open("w") as printed:
        variables = environment(WORKBENCH_API_KEY=KEY, CUDA_TEST_MARK=str(folder), **variables)
        return psutil.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=printed)


def with_the_key(processes):
    return sum(told(processes, lambda each: KEY in each.environ().values()))


def two_nodes(folder):
    """Neither node can see the driver's folder. The second is killed while it evaluates."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home, contextlib.ExitStack() as stack:
        variables, address = confinement(Path(home)), "127.0.0.1:6379"

        def start_node(name, *arguments):
            blind = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]
            with (log := Path(home, name)).open("w") as output:
                folders = {"XDG_CACHE_HOME": str(caches.root().parent), "TMPDIR": home}
                node = psutil.Popen(
                    [*blind, *RAY, *arguments], env=environment(**variables, **folders), stdout=output, stderr=output
                )
            stack.callback(kill, node)
            wait_until(lambda: "Ray runtime started" in log.read_text(), node, log)
            return node

        variables["PYTHONUNBUFFERED"] = "1"
        head = start_node("head", "--head", "--include-dashboard", "false", "--temp-dir", home)
        second = start_node("second", "--address", address)
        server = stack.enter_context(ModelServer(SCRIPT))
        theirs = {name: value for name, value in variables.items() if name.startswith("RAY_")}
        driver = start_tuning(folder, server, "--jobs", "2", "--rounds", "4", "--ray", address, **theirs)
        stack.callback(kill, driver)
        wait_until(lambda: len(server.requests) >= 2 and is_evaluating(second), driver, folder / "printed")
        keys = with_the_key(family(head) + family(second) + family(driver))
        kill(second)
        return {"status": driver.wait(400), "keys": keys}


def local(folder):
    with ModelServer(SCRIPT) as server:
        driver = start_tuning(folder, server, "--rounds", "1", "--ray", "local")
        wait_until(lambda: server.requests, driver, folder / "printed")
        keys = with_the_key(family(driver))
        listening = {each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"}
        return {"status": driver.wait(400), "keys": keys, "listening": sorted(listening)}


if __name__ == "__main__":
    bring_up_loopback()
    found = {"two_nodes": two_nodes, "local": local}[sys.argv[1]](Path(sys.argv[2]))
    print(json.dumps(found | {"unroutable": unroutable() - 1}))
