"""An MCP tool's result fits a client's cap, whatever it holds."""

import json
import random

import pytest

from workbench.mcp_server.size_cap import MAX_CHARACTERS, fitted


@pytest.mark.parametrize("seed", range(10))
def test_any_result_fits_and_keeps_its_small_fields(seed):
    chance = random.Random(seed)
    text = "HEAD" + chance.choice("x\n\U0001f680") * chance.randrange(10**6) + "TAIL"
    rounds = [{"idea": "i" * chance.choice([9, 900, 90_000])} for _ in range(chance.randrange(40))]
    result = fitted({"verdict": "pass", "best": {"time_us": 1.5}, "machine_code": text, "history": rounds})
    assert len(json.dumps(result, indent=2)) <= MAX_CHARACTERS and "machine_code" in result["cut"]
    assert (result["verdict"], result["best"]) == ("pass", {"time_us": 1.5})
    assert result["machine_code"].startswith("HEAD") and result["machine_code"].endswith("TAIL")


def test_a_small_result_is_unchanged():
    assert fitted({"lines": [1, 2], "ir": "text"}) == {"lines": [1, 2], "ir": "text"}
