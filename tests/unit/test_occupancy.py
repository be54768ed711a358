import pytest

from workbench.hardware.gpus import GPUS
from workbench.hardware.occupancy import occupancy


@pytest.mark.parametrize(
    ("gpu", "warps", "registers", "shared_bytes", "blocks", "fraction", "limit"),
    [
        ("h100", 8, 32, 0, 8, 1.0, "warps"),
        ("h100", 8, 33, 0, 6, 0.75, "registers"),
        ("h100", 1, 16, 0, 32, 0.5, "blocks"),
        ("h100", 4, 32, 113 * 1024, 2, 0.125, "shared memory"),
        ("h100", 4, 32, 113 * 1024 + 1, 1, 0.0625, "shared memory"),
        ("h100", 32, 65, 0, 0, 0.0, "registers"),
        # Each quarter of the registers holds 4 such warps, though the whole would hold 19.
        ("a100", 6, 104, 0, 2, 12 / 64, "registers"),
        # Turing allocates 256 bytes at a time: 128 would fit seven.
        ("t4", 2, 32, 9217, 6, 0.375, "shared memory"),
        ("mi300x", 4, 128, 0, 4, 0.5, "registers"),
        ("mi300x", 4, 129, 0, 3, 0.375, "registers"),
        ("mi300x", 4, 32, 32 * 1024, 2, 0.25, "shared memory"),
    ],
)
def test_blocks_per_sm(gpu, warps, registers, shared_bytes, blocks, fraction, limit):
    fits = occupancy(GPUS[gpu], warps=warps, registers=registers, shared_bytes=shared_bytes)
    assert (fits.blocks, fits.fraction, fits.limit) == (blocks, fraction, limit)
