"""Lists the warp stall reasons, with advice for each."""

from typing import NamedTuple


class Reason(NamedTuple):
    phrase: str
    """A regular expression for the words with which ncu's own advice names this stall reason."""
    waiting_for: str
    advice: str


REASONS = {
    "long_scoreboard": Reason(
        r"scoreboard dependency on an? L1TEX",
        "loads from global or local memory",
        "Keep more loads in flight: 16-byte loads, several per thread, issued well before their use (num_stages).",
    ),
    "short_scoreboard": Reason(
        r"scoreboard dependency on an? MIO",
        "shared memory or special functions",
        "Keep reused values in registers, remove bank conflicts, and use fewer divisions, exponentials and roots.",
    ),
    "barrier": Reason(
        r"CTA barrier",
        "the rest of the block at a barrier",
        "Use fewer barriers: warp shuffles inside a warp, smaller blocks, and equal work for each warp before one.",
    ),
    "membar": Reason(
        r"memory barrier",
        "a memory fence",
        "Use fewer fences, of the narrowest scope that is correct.",
    ),
    "lg_throttle": Reason(
        r"local and global",
        "room in the queue of global loads and stores",
        "Issue fewer and wider global accesses, and keep what is read again in registers or shared memory.",
    ),
    "mio_throttle": Reason(
        r"MIO (?:\(memory input/output\) )?instruction queue",
        "room in the queue of shared-memory instructions",
        "Read shared memory 16 bytes at a time, and compute more results per thread from each value read.",
    ),
    "math_pipe_throttle": Reason(
        r"(?:execution|math) pipe",
        "a busy arithmetic pipe",
        "Give that pipe less to do: a narrower dtype, folded constants, no work on masked or padded elements.",
    ),
    "wait": Reason(
        r"fixed latency",
        "the result of the previous instruction",
        "Unroll with independent accumulators, so that neighbouring instructions do not depend on each other.",
    ),
    "no_instruction": Reason(
        r"fetch an instruction|instruction cache miss",
        "instructions to be fetched",
        "Unroll less, so that the hot loop fits the instruction cache; give a very short kernel more work per thread.",
    ),
    "branch_resolving": Reason(
        r"branch target",
        "a branch to be resolved",
        "Unroll short loops, and replace short branches by selects.",
    ),
    "drain": Reason(
        r"after EXIT",
        "their last stores to finish",
        "Coalesce the stores, and spread them over the kernel instead of writing everything at its end.",
    ),
    "gmma": Reason(
        r"WARPGROUP|GMMA",
        "a warpgroup's matrix product",
        "Start the next product before waiting for the last, and do the other arithmetic while it runs.",
    ),
    "imc_miss": Reason(
        r"immediate constant cache",
        "constants, such as the kernel's arguments",
        "Give each block more work, and have all threads of a warp read the same constant.",
    ),
    "tex_throttle": Reason(
        r"texture operations|TEX instruction queue",
        "room in the texture queue",
        "Make fewer texture fetches. On consumer GPUs float64 arithmetic waits here too: use float32.",
    ),
    "sleeping": Reason(
        r"sleep state",
        "a sleep to end",
        "Shorten the sleeps, or speed up the producer that these warps poll for.",
    ),
}
USUAL = [reason for reason in REASONS if reason not in ("gmma", "imc_miss", "tex_throttle")]
"""The stall reasons that every chip counts and that a generated kernel is likely to meet."""


def metric(reason: str) -> str:
    return f"smsp__average_warps_issue_stalled_{reason}_per_issue_active.ratio"
