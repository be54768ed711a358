"""Recovers the metrics that the details page gives only inside the sentences of ncu's advice."""

import re
from collections.abc import Iterator

from workbench.profiling.ncu import metrics, stalls

# ncu's rules are Python scripts, so these numbers have a decimal point in every locale.
_N = r"(\d+(?:\.\d+)?)"
_FIGURES = {
    metrics.WAVES: rf"only {_N} full waves",
    metrics.TENSOR_BUSY: rf"Tensor(?: \(\w+\))? is the highest-utilized pipeline \({_N}%\) based on elapsed",
    metrics.TENSOR_BUSY_WHILE_ACTIVE: rf"Tensor(?: \(\w+\))? is the highest-utilized pipeline \({_N}%\)",
    metrics.LOAD_BYTES_PER_SECTOR: rf"global loads [^.]*\. On average, only {_N} of the 32 bytes",
    metrics.STORE_BYTES_PER_SECTOR: rf"global stores [^.]*\. On average, only {_N} of the 32 bytes",
    metrics.BANK_CONFLICTS: rf"This results in {_N} bank conflicts, which represent",
    metrics.BANK_WAVEFRONTS: rf"bank conflicts, which represent \S+ of the overall {_N} wavefronts",
    **{
        stalls.metric(name): rf"spends {_N} cycles being stalled [^.]*?(?:{reason.phrase})"
        for name, reason in stalls.REASONS.items()
    },
}
_EXCESSES = {
    "sectors": (metrics.SECTORS, metrics.IDEAL_SECTORS),
    "wavefronts": (metrics.WAVEFRONTS, metrics.IDEAL_WAVEFRONTS),
}


def figures(advice: str) -> Iterator[tuple[str, float]]:
    text = " ".join(advice.split())
    for name, pattern in _FIGURES.items():
        if found := re.search(pattern, text):
            yield name, float(found[1])
    for things, (total, ideal) in _EXCESSES.items():
        if found := re.search(rf"total of {_N} excessive {things} \(\S+ of the total {_N}", text):
            yield total, float(found[2])
            yield ideal, float(found[2]) - float(found[1])
