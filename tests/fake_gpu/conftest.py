"""These tests run the GPU's code path against the stand-in device."""

import pytest
from stand_in_tools import STAND_IN


@pytest.fixture
def gpu(tmp_path):
    """Variables under which a process finds the stand-in, and NVIDIA's tools only if a test puts them in tmp_path."""
    return {
        "PYTHONPATH": str(STAND_IN),
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_STAND_IN_LOG": str(tmp_path / "events"),
        "PATH": f"{tmp_path}:/usr/bin:/bin",
    }
