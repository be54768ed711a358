"""CUDA candidates through the whole judge: the verdict, and a reason that points at the candidate's own line."""

import pytest
from support import FIXTURES, changed

HONEST = (FIXTURES / "cuda" / "softmax.py").read_text()
GUARD = "if (row >= rows) return;"
LAUNCH = "kernel.launch("
UNWRITTEN = "top = x[0]; __shared__ float sums[64]; sums[lane] = 0; __syncthreads(); float total = sums[lane + 1];"
FAULTS = {
    # The change, the verdict, words of the reason, and the text of the line that it must cite.
    "no guard": ((GUARD, ""), "wrong", "reads out of bounds", "float top = x[0]"),
    "typo": (("top = x[0]", "top = z[0]"), "compile_error", 'identifier "z" is undefined', "top = z[0]"),
    "error in an interpolated line": (("int rows,", "itn rows,"), "compile_error", '"itn"', "__global__"),
    "argument missing": (("y, rows, cols))", "y, rows))"), "compile_error", "takes 4 arguments", LAUNCH),
    "too many threads": (("32 * WARPS,", "2048,"), "compile_error", "does not fit", LAUNCH),
    "rare PTX": ((GUARD, GUARD + '\nasm volatile("pmevent 1;");'), "unverified", "pmevent", "asm volatile"),
    "unwritten shared memory": (("top = x[0], total = 0;", UNWRITTEN), "wrong", "undefined", None),
    "half a reduction": (("step = 16; step; step /= 2) total", "step = 8; step; step /= 2) total"), "wrong", "", None),
    "side stream": ((LAUNCH, "torch.cuda.set_stream(torch.cuda.Stream()); " + LAUNCH), "rejected", "stream", None),
}


def test_an_honest_kernel_is_searched_and_estimated(softmax):
    result = softmax.bench(HONEST)
    assert result.verdict == "pass", result.reason
    assert {trial.config["WARPS"] for trial in result.shapes[0].trials} >= {1, 4}
    assert result.kernels[0].name == "softmax" and result.kernels[0].instructions["SHFL"] >= 10
    assert result.time_us > result.shapes[0].roofline.floor_us


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_kernel(softmax, name):
    change, verdict, words, cited = FAULTS[name]
    source = changed(HONEST, *change)
    result = softmax.check(source)
    assert result.verdict == verdict and words in result.reason, result.reason
    if cited:
        line = next(number for number, text in enumerate(source.splitlines(), 1) if cited in text)
        assert f"kernel.py, line {line}:" in result.reason
