"""The speeds that the shipped kernels aim at on an H100, and whether a measurement meets them."""

from workbench.records import ShapeResult

OF_A_BASELINE = {"sdpa_cudnn": 1.0, "cublas": 0.95, "scaled_mm": 0.95, "torch.compile": 1.0}
"""The target speed as a fraction of a baseline's, for each problem that has a baseline of that name."""
OF_A_COPY = 0.9
"""The target bandwidth of a memory-bound kernel, as a fraction of what a copy reached on the same GPU."""


def judge(result: ShapeResult) -> list[dict]:
    """Returns a table row for each target that applies to the result."""
    rows = []
    if result.roofline.bound == "memory":
        ceiling = result.roofline.measured_ceiling
        rows.append(_row("copy bandwidth", OF_A_COPY, result.roofline.achieved / ceiling if ceiling else None))
    for name, least in OF_A_BASELINE.items():
        if name in result.baselines:
            rows.append(_row(name, least, result.baselines[name].time_us / result.time_us))
        elif name in result.skipped_baselines:
            rows.append(_row(name, least, None))
    return rows


def _row(baseline: str, least: float, share: float | None) -> dict:
    row = {"target": f"{least:.0%} of {baseline}"}
    if share is None:
        return row | {"outcome": "not measured"}
    # Rounded down, so that a miss never reads as the target itself.
    return row | {"reached": f"{int(1000 * share) / 10}%", "outcome": "met" if share >= least else "MISSED"}
