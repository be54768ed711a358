"""Where evaluations run: a fork server, the target GPU, and that GPU's lock."""

from dataclasses import dataclass

from workbench.hardware.detect import Target
from workbench.harness.fork_server import ForkServer
from workbench.harness.gpu_lock import GpuLock


@dataclass(frozen=True)
class Machine:
    server: ForkServer
    target: Target
    lock: GpuLock
