"""Compares the cost model with a sweep of a mixture-of-experts layer that was recorded on an H100.

    python benchmarks/cost_model.py [TOKENS ...]

The kernel in experts/ does the work that the sweep timed, but for the routing. The recordings are in ../shared.
"""

import sys
from pathlib import Path

import pandas as pd

from workbench.evaluation.evaluator import Evaluator
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.hardware import roofline
from workbench.harness.child_process import Failed

RECORDINGS = Path(__file__).resolve().parents[2] / "shared" / "recordings"
EXPERTS = Path(__file__).with_name("experts")
LAYER = {"experts": 72, "top_k": 10, "hidden": 4096, "inner": 384}
NAMES = {"BLOCK_SIZE_N": "BLOCK_N", "BLOCK_SIZE_K": "BLOCK_K", "GROUP_SIZE_M": "GROUP_M"}
SAMPLE, SEED = 160, 0


def estimates(evaluator: Evaluator, tokens: int) -> pd.DataFrame:
    sweep = pd.read_csv(RECORDINGS / f"moe_h100_{tokens}.csv.gz").rename(columns=NAMES)
    sample = sweep.sample(SAMPLE, random_state=SEED).assign(estimate_us=float("nan"), roofline_us=float("nan"))
    with evaluator.context.processes((EXPERTS / "start.py").read_text(), evaluator.timeout_s) as processes:
        compiler = InspectionCache(processes, evaluator.context.cases)
        for block_m, rows in sample.groupby("BLOCK_SIZE_M"):
            shape = {"tokens": tokens, "block_m": int(block_m), **LAYER}
            configs = rows[[*NAMES.values(), "num_warps", "num_stages"]].to_dict("index")
            compiler.ahead([shape], list(configs.values()), keep_s=0)
            for place, config in configs.items():
                try:
                    time_us = compiler.inspect(shape, config).estimate_us
                except Failed as failed:
                    print(f"left out, block_m={block_m} {config}: {failed.failure.reason}", file=sys.stderr)
                    continue
                share = roofline.place(evaluator.target.gpu, evaluator.context.cases.outline(shape).work, time_us).share
                sample.loc[place, ["estimate_us", "roofline_us"]] = time_us, share * time_us
    return sample.dropna()


def figures(sample: pd.DataFrame) -> dict[str, str]:
    ratio = sample.estimate_us / sample.time_us
    return {
        "configs": str(len(sample)),
        "Spearman": f"{sample.estimate_us.corr(sample.time_us, method='spearman'):.3f}",
        "best of top five": f"{sample.nsmallest(5, 'estimate_us').time_us.min() / sample.time_us.min() - 1:+.1%}",
        "median error": f"{(ratio - 1).abs().median():.1%}",
        "median estimate / time": f"{ratio.median():.2f}",
        "under the roofline": str((sample.estimate_us < sample.roofline_us).sum()),
    }


def main(counts: list[int]) -> int:
    if not RECORDINGS.is_dir():
        print("The recordings are not in ../shared/recordings.", file=sys.stderr)
        return 2
    with Evaluator(EXPERTS, gpu="h100", timeout_s=3600) as evaluator:
        evaluator.prepare(timed=False)
        table = pd.DataFrame({tokens: figures(estimates(evaluator, tokens)) for tokens in counts})
    print(table.T.rename_axis("tokens").to_string())
    return 0


if __name__ == "__main__":
    sys.exit(main([int(each) for each in sys.argv[1:]] or [1, 512, 4096]))
