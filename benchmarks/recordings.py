"""Pairs the times in ../shared/timings with the kernels in recorded/, which restate what was timed.

A third of the operators are set aside: the cost model's constants are chosen without them.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from workbench.hardware import gpus

TIMINGS = Path(__file__).resolve().parents[2] / "shared" / "timings"
KERNELS = Path(__file__).with_name("recorded")
SET_ASIDE = {"kl_div", "layer_norm", "paged_attention", "rope", "swiglu", "plain_matmul"}
"""So is each KernelBench task whose number is a multiple of three."""
LEAST_GRAPH_US = 20  # Shorter replays in a CUDA graph say little about a stopwatch that empties L2.
LEAST_TASK_US = 500  # KernelBench's shorter times include the host's.
OTHER_DESIGN = {33, 37, 89, 90, 91, 93, 94, 95, 98, 99}
"""Tasks of level 1 for which torch.compile splits a reduction or scans, where the workbench's start does not."""


@dataclass(frozen=True)
class Recording:
    operator: str
    gpu: str
    time_us: float
    shape: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    dtype: str | None = None
    in_graph: bool = False
    """Whether calls ran back to back, so that the time lacks what a stopwatch adds."""
    level: int = 0
    """For a KernelBench task, its level."""

    @property
    def is_set_aside(self) -> bool:
        return int(self.operator.partition("_")[0]) % 3 == 0 if self.level else self.operator in SET_ASIDE


def _table(name: str) -> list[dict]:
    return pd.read_csv(TIMINGS / name).to_dict("records")


def _key(name: str) -> str | None:
    gpu = gpus.by_device_name(name)
    return gpu.key if gpu and gpu.vendor == "nvidia" else None


def _liger() -> Iterator[Recording]:
    for row in _table("liger.csv"):
        operator, sizes = row["operator"].removeprefix("megatron_"), json.loads(row["fixed"])
        is_restated = row["one_kernel"] or operator in ("jsd", "dyt", "poly_norm")
        if not (is_restated and row["mode"] == "forward" and row["language"] == "triton" and _key(row["gpu"])):
            continue
        if sizes.get("beta") or (operator == "jsd" and "B200" in row["gpu"]):  # Those are other kernels.
            continue
        sizes[row["axis"]] = int(row["value"])
        rows = (
            sizes.get("BT")
            or sizes.get("M")
            or sizes.get("B", 1) * sizes.get("S", sizes.get("T", sizes.get("seq_len")))
        )
        width = next(sizes[n] for n in ("D", "V", "N", "H", "ffn_local", "vocab_size", "hidden_size") if n in sizes)
        shape, config = {"rows": rows, "width": width}, {}
        if operator == "rope":
            shape = {"rows": rows, "head_dim": width // 32}
        elif operator == "embedding":
            shape["words"] = sizes["V"]
        elif operator not in ("jsd", "dyt"):
            block = min(width, 16384) if operator in ("tvd", "kl_div") else width
            config = {"num_warps": 4 << sum(block >= least for least in (2048, 8192, 32768))}
        dtype = sizes.get("dtype", "").removeprefix("torch.") or None
        yield Recording(operator, _key(row["gpu"]), row["median_us"], shape, config, dtype)


def _attention() -> Iterator[Recording]:
    tuned = ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages")
    for row in _table("dejavu_flash_attention.csv"):
        if _key(row["gpu"]) and row["time_us"] >= LEAST_GRAPH_US:
            shape, config = (
                {"seq": row["max_seq"], "kv_heads": row["kv_heads"]},
                {n: row[n] for n in (*tuned, "PRE_LOAD_V")},
            )
            yield Recording("flash_attention", _key(row["gpu"]), row["time_us"], shape, config, in_graph=True)
    for row in _table("dejavu_paged_attention.csv"):
        is_alone = (row["max_seq_q"], row["max_seq_k"]) == (row["avg_seq_q"], row["avg_seq_k"])
        if _key(row["gpu"]) and is_alone and row["time_us"] >= LEAST_GRAPH_US:
            shape = {"queries": row["max_seq_q"], "seq": row["max_seq_k"]}
            config = {name: row[name] for name in tuned} | {"stops": row["code_version"] == "2e68df1b"}
            yield Recording("paged_attention", _key(row["gpu"]), row["time_us"], shape, config, in_graph=True)


def _gluon() -> Iterator[Recording]:
    for row in _table("gluon_matmul.csv"):
        is_restated = row["design"] in ("synchronous", "async_mma", "pipelined", "persistent") and pd.isna(
            row["GROUP_M"]
        )
        if row["gpu"] == "Hopper" and is_restated:
            config = {name: int(row[name]) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "buffers", "num_warps")}
            shape, config["design"] = {axis: row[axis] for axis in "mnk"}, row["design"]
            yield Recording("gluon_matmul", "h100", row["time_us"], shape, config, in_graph="graph" in row["timer"])


def _cuda() -> Iterator[Recording]:
    for row in _table("fastcu.csv"):
        if row["design"].startswith("kernel"):
            yield Recording("sums", "h100", row["time_us"], {"n": row["size"]}, {"design": int(row["design"][-1])})
    for row in _table("thunderkittens_b200.csv")[:3]:
        config, dtype = {"tiled": row["level"] == "3"}, "float32" if row["level"] == "1" else "bfloat16"
        yield Recording("plain_matmul", "b200", row["time_us"], {"n": row["n"]}, config, dtype)
    for row in pd.read_csv(TIMINGS / "dedispersion_a100.csv.gz").sample(6, random_state=0).to_dict("records"):
        yield Recording("dedispersion", "a100", row.pop("time_us"), {"samples": 25000}, row)


def kernels() -> list[Recording]:
    return [*_liger(), *_attention(), *_gluon(), *_cuda()]


def tasks() -> list[Recording]:
    """Returns torch.compile's times for KernelBench's first two levels."""
    return [
        Recording(row["task"], _key(row["gpu"]), row["min_us"], level=row["level"])
        for row in _table("kernelbench.csv")
        if row["mode"] == "inductor"
        and row["level"] < 3
        and row["min_us"] >= LEAST_TASK_US
        and not row["task_changed_since"]
        if not (row["level"] == 1 and int(row["task"].partition("_")[0]) in OTHER_DESIGN)
    ]
