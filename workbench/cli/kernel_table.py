"""The last step of `gpu-check`: each kernel, at its default config, beside its baselines and its estimate."""

import sys
from pathlib import Path

import pandas

from workbench import content
from workbench.evaluation.pipeline import timed_afresh
from workbench.evaluation.session import Session
from workbench.problems import locate
from workbench.records import Evaluation
from workbench.text import format_shape, one_line, read_source
from workbench.workers.forks import ForkServer


def _rows(name: str, evaluation: Evaluation) -> list[dict]:
    row = {"kernel": name, "timed_calls": evaluation.verdict}
    return [
        row
        | {
            "shape": format_shape(each.shape),
            f"{each.evidence}_us": each.time_us,
            "model_estimate_us": each.estimate_us,
        }
        | {"speedup": each.speedup, "over": each.baseline}
        | {f"{baseline}_us": timing.time_us for baseline, timing in each.baselines.items()}
        for each in evaluation.shapes
    ] or [row | {"reason": one_line(evaluation.reason)}]


def write_table(out: Path, problems: dict[str, Path]) -> bool:
    """Whether all were right. The table is rewritten after each kernel, so that running out of time loses little."""
    rows: list[dict] = []
    server = ForkServer()
    for problem, file in problems.items():
        with Session(file, server=server) as session:
            session.prepare()
            blank = Evaluation(verdict="pass", reason="", evidence=session.target.evidence, gpu=session.target.gpu.name)
            for kernel in reversed(locate.kernels_of(file)):  # The slow starts come last.
                evaluation = timed_afresh(session, read_source(kernel), [{}] * len(session.problem.shapes), blank)
                (out / f"{problem}-{kernel.stem}.json").write_text(evaluation.model_dump_json(indent=1))
                rows += _rows(f"{problem}/{kernel.stem}", evaluation)
                table = pandas.DataFrame(rows).round(2).to_string(index=False, na_rep="-")
                (out / "kernels.txt").write_text(table + "\n")
    server.close()
    return all(row["timed_calls"] == "pass" for row in rows)


if __name__ == "__main__":
    sys.exit(not write_table(Path(sys.argv[1]), content.problems()))
