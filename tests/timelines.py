"""Builds small PyTorch traces and nsys databases with known faults. Times are in microseconds."""

import contextlib
import json
import sqlite3

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n"
POINTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor<float> >(int)"
NCCL = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


class Program:
    """A host that queues work for one GPU, which runs each stream's in order."""

    def __init__(self, rank=None):
        self.events, self.now, self.free_at, self.steps, self.rank = [], 1000.0, {}, 0, rank

    def _add(self, category, name, start, length, tid=1, **args):
        self.events.append({"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, "ts": start, "dur": length})
        self.events[-1]["args"] = args

    @contextlib.contextmanager
    def inside(self, name, category="user_annotation", **args):
        start = self.now
        self.now += 1
        yield
        self.now += 1
        self._add(category, name, start, self.now - start, **args)

    def step(self):
        self.steps += 1
        return self.inside(f"ProfilerStep#{self.steps}")

    def line(self, place):
        self.host(f"at line {place}", 0, "cpu_op")

    def host(self, name, length, category="user_annotation"):
        with self.inside(name, category):
            self.now += length

    def launch(self, name, length, operator="aten::mm", category="kernel", stream=7, host=10, dims=None, **args):
        tie = len(self.events)
        with self.inside(operator, "cpu_op", **{"Input Dims": dims}):
            self.now += host
            with self.inside("cudaLaunchKernel", "cuda_runtime", correlation=tie):
                start = max(self.now, self.free_at.get(stream, 0))
                self._add(category, name, start, length, tid=stream, correlation=tie, device=self.rank or 0, **args)
        self.free_at[stream] = start + length

    def wait(self, operator="aten::item"):
        with self.inside(operator, "cpu_op"), self.inside("cudaStreamSynchronize", "cuda_runtime"):
            self.now = max([self.now, *self.free_at.values()])

    def join(self):
        self.free_at = dict.fromkeys(self.free_at, max(self.free_at.values()))

    def trace(self):
        ranked = {} if self.rank is None else {"distributedInfo": {"rank": self.rank}}
        return {"deviceProperties": [{"id": 0, "name": "NVIDIA H100"}], **ranked, "traceEvents": self.events}

    def write(self, path):
        path.write_text(json.dumps(self.trace(), indent=1))
        return path


def program(step, steps=4, rank=None):
    made = Program(rank)
    for _ in range(steps):
        with made.step():
            step(made)
    return made


def database(path, **tables):
    """Each table is a list of dicts."""
    with contextlib.closing(sqlite3.connect(path)) as file, file:
        for name, rows in tables.items():
            file.execute(f"CREATE TABLE {name} ({', '.join(rows[0])})")
            file.executemany(f"INSERT INTO {name} VALUES ({', '.join(':' + key for key in rows[0])})", rows)
    return path
