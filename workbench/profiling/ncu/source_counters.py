"""Reads ncu's warp samples: at which instruction the warps were, and what they were waiting for."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.profiling.ncu import metrics, stalls

METRICS = ("inst_executed", "group:smsp__pcsamp_warp_stall_reasons")
"""`inst_executed` has a value for every instruction, so its lowest address is where the kernel begins."""
_STALL = re.compile(r"smsp__pcsamp_warps_issue_stalled_(\w+?)(?<!_not_issued)$")
_INSTANCE = re.compile(r"0x([0-9a-f]+): ([\d,]+)")
_WHY = {reason: f"waiting for {each.waiting_for}" for reason, each in stalls.REASONS.items()}
_WHY |= {"selected": "issuing instructions", "not_selected": "waiting for the scheduler"}
_WHY |= {"no_instructions": _WHY["no_instruction"]}


@dataclass(frozen=True)
class SampledLaunch:
    name: str
    """The kernel's name, without its namespace and its template arguments."""
    share: float
    """The launch's part of the time of all the report's launches."""
    instructions: int
    samples: Counter[tuple[int, str]]
    """The number of samples, by the instruction's offset in the kernel and the stall reason."""

    def by_line(self, line_at: dict[int, int]) -> Iterator[tuple[int, float, str]]:
        """Yields each source line with its share of the time, and its most frequent stalls."""
        reasons: dict[int, Counter[str]] = defaultdict(Counter)
        for (offset, reason), count in self.samples.items():
            if line := line_at.get(offset):
                reasons[line][reason] += count
        for line, counts in reasons.items():
            most = [reason for reason, count in counts.most_common(2) if count > counts.total() / 5]
            why = "; ".join(f"{_WHY.get(reason, 'stalled')} ({reason})" for reason in most)
            yield line, self.share * counts.total() / self.samples.total(), why or "stalls of many kinds"


def read(table: list[list[str]]) -> list[SampledLaunch]:
    """Reads the raw page with each metric's instances, as `tool.export_instances` gives it."""
    launches = [dict(zip(table[0], row, strict=True)) for row in table[2:]]
    durations = [float(re.sub(r"[^\d.]", "", each.get(metrics.DURATION, "")) or 0) for each in launches]
    found = []
    for cells, duration in zip(launches, durations, strict=True):
        addresses = [int(address, 16) for address, _ in _INSTANCE.findall(cells.get(METRICS[0], ""))]
        if not addresses or not duration:
            continue
        first, samples = min(addresses), Counter[tuple[int, str]]()
        for heading, cell in cells.items():
            for address, count in _INSTANCE.findall(cell) if (stall := _STALL.match(heading)) else []:
                samples[int(address, 16) - first, stall[1] if stall else ""] += int(count.replace(",", ""))
        name = re.split(r"[<(]", cells["Kernel Name"].removeprefix("void "))[0].rpartition("::")[2]
        found.append(SampledLaunch(name, duration / sum(durations), len(addresses), +samples))
    return found
