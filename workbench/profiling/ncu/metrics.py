"""The names of ncu's metrics: those that the analysis reads, their other spellings, and those to ask a chip for."""

import re

from workbench.profiling.ncu import stalls

DURATION = "gpu__time_duration.sum"
SM_CLOCK = "sm__cycles_elapsed.avg.per_second"
SM_CYCLES = "sm__cycles_elapsed.avg"
SM_BUSY = "sm__throughput.avg.pct_of_peak_sustained_elapsed"
MEMORY_BUSY = "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed"
DRAM_BUSY = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"
L1_BUSY = "l1tex__throughput.avg.pct_of_peak_sustained_active"
L2_BUSY = "lts__throughput.avg.pct_of_peak_sustained_elapsed"
TENSOR_BUSY = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
TENSOR_BUSY_WHILE_ACTIVE = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active"
L2_HITS = "lts__t_sector_hit_rate.pct"

DRAM_BYTES = "dram__bytes.sum"
DRAM_READ = "dram__bytes_read.sum"
DRAM_WRITTEN = "dram__bytes_write.sum"
DRAM_RATE = "dram__bytes.sum.per_second"
DRAM_PEAK = "dram__bytes.sum.peak_sustained"
DRAM_CLOCK = "dram__cycles_elapsed.avg.per_second"

SECTORS = "memory_l2_theoretical_sectors_global"
IDEAL_SECTORS = "memory_l2_theoretical_sectors_global_ideal"
LOAD_BYTES_PER_SECTOR = "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.ratio"
STORE_BYTES_PER_SECTOR = "smsp__sass_average_data_bytes_per_sector_mem_global_op_st.ratio"
LOAD_REQUESTS = "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum"
LOAD_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum"
STORE_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum"
LOCAL_LOAD_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum"
LOCAL_STORE_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum"
SPILL_REQUESTS = "derived__local_spilling_requests"
INSTRUCTIONS = "smsp__inst_executed.sum"
WAVEFRONTS = "memory_l1_wavefronts_shared"
IDEAL_WAVEFRONTS = "memory_l1_wavefronts_shared_ideal"
BANK_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
BANK_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
ACTIVE_THREADS = "smsp__thread_inst_executed_per_inst_executed.ratio"
CYCLES_PER_ISSUE = "smsp__average_warp_latency_per_inst_issued.ratio"

GRID_SIZE = "launch__grid_size"
BLOCK_SIZE = "launch__block_size"
REGISTERS = "launch__registers_per_thread"
STATIC_SHARED = "launch__shared_mem_per_block_static"
DYNAMIC_SHARED = "launch__shared_mem_per_block_dynamic"
DRIVER_SHARED = "launch__shared_mem_per_block_driver"
SHARED_CARVEOUT = "launch__shared_mem_config_size"
WAVES = "launch__waves_per_multiprocessor"
ACHIEVED_OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
THEORETICAL_OCCUPANCY = "sm__maximum_warps_per_active_cycle_pct"
THEORETICAL_WARPS = "sm__maximum_warps_avg_per_active_cycle"
BLOCK_LIMITS = {
    "warps": "launch__occupancy_limit_warps",
    "blocks": "launch__occupancy_limit_blocks",
    "registers": "launch__occupancy_limit_registers",
    "shared memory": "launch__occupancy_limit_shared_mem",
    "barriers": "launch__occupancy_limit_barriers",
}

GPU_NAME = "device__attribute_display_name"
MAJOR = "device__attribute_compute_capability_major"
MINOR = "device__attribute_compute_capability_minor"
SMS = "device__attribute_multiprocessor_count"
SM_WARPS = "device__attribute_max_warps_per_multiprocessor"
SM_BLOCKS = "device__attribute_max_blocks_per_multiprocessor"
SM_SHARED = "device__attribute_max_shared_memory_per_multiprocessor"

CALLS = "invocations"
"""A pseudo-metric that ncu does not have: the number of launches that a row of `--print-summary` averages."""

# The details page prints labels, and they have changed between versions.
_SPELLINGS = {
    DURATION: ["Duration"],
    SM_CLOCK: ["SM Frequency", "gpc__cycles_elapsed.avg.per_second", "smsp__cycles_elapsed.avg.per_second"],
    SM_BUSY: ["Compute (SM) Throughput", "Compute (SM) [%]", "SM [%]", "SOL SM", "Compute Throughput"],
    MEMORY_BUSY: ["Memory Throughput", "Memory [%]", "SOL Memory"],
    DRAM_BUSY: ["DRAM Throughput", "SOL DRAM", "SOL FB", "dram__throughput.avg.pct_of_peak_sustained_elapsed"],
    L1_BUSY: [
        "L1/TEX Cache Throughput",
        "SOL L1/TEX Cache",
        "SOL TEX",
        "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    ],
    L2_BUSY: ["L2 Cache Throughput", "SOL L2 Cache", "SOL L2"],
    L2_HITS: ["L2 Hit Rate"],
    DRAM_READ: ["dram__bytes_op_read.sum"],
    DRAM_WRITTEN: ["dram__bytes_op_write.sum"],
    DRAM_CLOCK: ["DRAM Frequency", "Memory Frequency"],
    SECTORS: ["memory_l2_sectors_global"],
    IDEAL_SECTORS: ["memory_l2_sectors_global_ideal"],
    WAVEFRONTS: ["memory_l1_sectors_shared"],
    IDEAL_WAVEFRONTS: ["memory_l1_sectors_shared_ideal"],
    SPILL_REQUESTS: ["Local Memory Spilling Requests"],
    INSTRUCTIONS: ["Executed Instructions"],
    ACTIVE_THREADS: ["Avg. Active Threads Per Warp"],
    CYCLES_PER_ISSUE: ["Warp Cycles Per Issued Instruction"],
    GRID_SIZE: ["Grid Size"],
    BLOCK_SIZE: ["Block Size"],
    REGISTERS: ["Registers Per Thread"],
    STATIC_SHARED: ["Static Shared Memory Per Block"],
    DYNAMIC_SHARED: ["Dynamic Shared Memory Per Block"],
    DRIVER_SHARED: ["Driver Shared Memory Per Block"],
    SHARED_CARVEOUT: ["Shared Memory Configuration Size"],
    WAVES: ["Waves Per SM"],
    ACHIEVED_OCCUPANCY: ["Achieved Occupancy"],
    THEORETICAL_OCCUPANCY: ["Theoretical Occupancy"],
    THEORETICAL_WARPS: ["Theoretical Active Warps per SM"],
    BLOCK_LIMITS["warps"]: ["Block Limit Warps"],
    BLOCK_LIMITS["blocks"]: ["Block Limit SM"],
    BLOCK_LIMITS["registers"]: ["Block Limit Registers"],
    BLOCK_LIMITS["shared memory"]: ["Block Limit Shared Mem"],
    BLOCK_LIMITS["barriers"]: ["Block Limit Barriers"],
    SMS: ["# SMs", "launch__sm_count"],
    **{stalls.metric(reason): [f"Stall {reason.replace('_', ' ')}"] for reason in stalls.REASONS},
}
_NAMES = {spelling.casefold(): name for name, spellings in _SPELLINGS.items() for spelling in spellings}
_FAMILIES = re.compile(r"sm(?:sp)?__(?:ops_path_tensor|inst_executed_pipe_tensor|sass_thread_inst_executed_op)")
_LABEL_AND_NAME = re.compile(r".* \((\w+__[\w.]+)\)")

_ON_EVERY_CHIP = [
    *(DURATION, SM_CLOCK, SM_BUSY, MEMORY_BUSY, DRAM_BUSY, L1_BUSY, L2_BUSY, TENSOR_BUSY, L2_HITS),
    *(DRAM_BYTES, DRAM_PEAK, DRAM_CLOCK, SECTORS, IDEAL_SECTORS, WAVEFRONTS, IDEAL_WAVEFRONTS),
    *(LOCAL_LOAD_SECTORS, LOCAL_STORE_SECTORS, ACTIVE_THREADS, CYCLES_PER_ISSUE),
    *(GRID_SIZE, BLOCK_SIZE, REGISTERS, STATIC_SHARED, DYNAMIC_SHARED, DRIVER_SHARED, SHARED_CARVEOUT, WAVES),
    *(ACHIEVED_OCCUPANCY, THEORETICAL_OCCUPANCY),
    "sm__sass_thread_inst_executed_op_ffma_pred_on.sum.peak_sustained",
    *(f"smsp__sass_thread_inst_executed_op_{kind}{op}_pred_on.sum" for kind in "fh" for op in ("add", "mul", "fma")),
]
_AMPERE = ["fp16_dst_fp16", "fp16_dst_fp32", "bf16_dst_fp32", "tf32_dst_fp32"]
# Asking for a metric that the chip lacks fails the whole profile, so an unlisted chip gets no tensor metrics.
_TENSOR_PATHS = {
    75: ["fp16_dst_fp16", "fp16_bf16_tf32_dst_fp32", "int8"],
    80: [*_AMPERE, "int8"],
    86: [*_AMPERE, "int8"],
    89: [*_AMPERE, "fp8", "int8"],
    90: ["fp16", "bf16_dst_fp32", "tf32_dst_fp32", "fp8", "int8"],
    100: [*_AMPERE, "fp4_fp6_fp8_dst_fp32", "int8"],
    120: [*_AMPERE, "fp8_dst_fp32", "int8"],
}
_READ = {
    *_SPELLINGS,
    *_ON_EVERY_CHIP,
    *(TENSOR_BUSY_WHILE_ACTIVE, DRAM_RATE, LOAD_BYTES_PER_SECTOR, STORE_BYTES_PER_SECTOR, CALLS),
    *(LOAD_REQUESTS, LOAD_SECTORS, STORE_SECTORS, BANK_CONFLICTS, BANK_WAVEFRONTS),
    *(SM_CYCLES, MAJOR, MINOR, SM_WARPS, SM_BLOCKS, SM_SHARED),
}


def to_collect(arch: int) -> list[str]:
    """Returns just the metrics that the findings need, since each extra counter can cost another kernel replay."""
    reasons = [*stalls.USUAL, *["gmma"] * (arch == 90)]
    tensor = [f"sm__ops_path_tensor_src_{path}.sum" for path in _TENSOR_PATHS.get(arch, [])]
    return [*_ON_EVERY_CHIP, *tensor, *map(stalls.metric, reasons)]


def canonical(label: str, base_unit: str) -> str:
    """Returns the canonical name of the metric with this label, or the label itself if it is unknown."""
    label = " ".join(label.split())
    if both := _LABEL_AND_NAME.fullmatch(label):
        label = both[1]
    name = _NAMES.get(label.casefold(), label.lower() if "_" in label else label)
    # Two sections each have a "Memory Throughput", and only the unit tells them apart.
    return DRAM_RATE if name == MEMORY_BUSY and base_unit == "byte/s" else name


def is_name(heading: str) -> bool:
    """Whether a column of the raw page is a metric, and not the process, the host or an NVTX range."""
    return "__" in heading or heading.lower().startswith("memory_")


def is_read(name: str) -> bool:
    return name in _READ or _FAMILIES.match(name) is not None


def required_unit(name: str) -> str | None:
    """Returns the base unit of a metric that ncu scales, whose value is meaningless without one, or else None."""
    if name == DURATION:
        return "ns"
    if name in (SM_CLOCK, DRAM_CLOCK):
        return "cycle/s"
    if name in (DRAM_BYTES, DRAM_READ, DRAM_WRITTEN, SHARED_CARVEOUT):
        return "byte"
    if name in (STATIC_SHARED, DYNAMIC_SHARED, DRIVER_SHARED):
        return "byte/block"
    return {DRAM_RATE: "byte/s", DRAM_PEAK: "byte/cycle"}.get(name)
