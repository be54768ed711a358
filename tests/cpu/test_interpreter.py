"""The interpreter computes what a GPU would. Each kernel goes through the real compiler."""

import textwrap

import pytest
import torch
from support import IMPORTS

from workbench.hardware.gpus import GPUS
from workbench.harness.child_process import Failed
from workbench.harness.requests import Call

X = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def compute(softmax):
    def compute(body, x=X, dtype=None, *, helpers="", grid=1, gpu="h100", launch="x"):
        """The body gets the 16 x 16 tile `x`, and sets `y` or writes through `y_ptr` itself."""
        store = "\ntl.store(y_ptr + at, y)" if "y_ptr" not in body else ""
        source = f"""{IMPORTS}from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor
{helpers}
@triton.jit
def kernel(x_ptr, y_ptr, extra, n):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + at)
{textwrap.indent(body + store, "    ")}

def run(x):
    y = torch.zeros_like(x, dtype={dtype or x.dtype})
    kernel[({grid},)](x, y, {launch}, 5)
    return y
"""
        with (
            softmax.context.processes(source, softmax.timeout_s, GPUS[gpu]) as processes,
            processes.borrow("interpreter") as child,
        ):
            return child.ask(Call(), [x])[1][0]

    return compute


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_arithmetic_rounds_after_each_operation(compute, dtype):
    x = X.to(dtype)
    assert torch.equal(compute("y = (x * x + x) * x", x), (x * x + x) * x)
    assert torch.equal(compute("y = x", X, dtype), x)


def test_casts_round_saturate_and_truncate_as_the_hardware_does(compute):
    toward_zero = compute("y = x.to(tl.bfloat16, fp_downcast_rounding='rtz')", X, torch.bfloat16)
    assert torch.equal(toward_zero.view(torch.int16), (X.view(torch.int32) >> 16).short())
    eight_bits = compute("y = (x * 500).to(tl.float8e4nv).to(tl.float32)")
    assert torch.equal(eight_bits, (X * 500).clamp(-448, 448).to(torch.float8_e4m3fn).float())
    assert torch.equal(
        compute("y = (x * 2e9).to(tl.int32)", X, torch.int32), (X * 2e9).double().clamp(-(2**31), 2**31 - 1).int()
    )


def test_a_float32_dot_is_tf32_unless_told_otherwise(compute):
    cut = (X.view(torch.int32) & -(2**13)).view(torch.float32)
    torch.testing.assert_close(compute("y = tl.dot(x, x)"), cut @ cut)
    torch.testing.assert_close(compute("y = tl.dot(x, x, input_precision='ieee')"), X @ X)
    assert (cut @ cut - X @ X).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("gpu", "option", "exact"), [("h100", "", False), ("h100", "max_num_imprecise_acc=64", True), ("b200", "", True)]
)
def test_hopper_drops_small_fp8_products_unless_sums_are_promoted(compute, gpu, option, exact):
    """With 13 bits after the point, a sum of 8192 or more has no room for a product of 0.75, and one of 2048 has."""
    body = f"""a, b = tl.full([64, 64], 1.5, tl.float32).to(tl.float8e4nv), tl.full([64, 16], 0.5, tl.float32)
sums = tl.dot(a, b.to(tl.float8e4nv), tl.broadcast_to(tl.max(x, 0)[None, :], 64, 16), {option})
y = tl.broadcast_to(tl.max(sums, 0)[None, :], 16, 16)"""
    x = torch.tensor([0.0, 2048, 8192, -9000]).repeat(16, 4)
    assert torch.equal(compute(body, x, gpu=gpu), x + 48 * (exact | (x.abs() < 8192)))


def test_libdevice(compute):
    body = "y = libdevice.tanh(x) + libdevice.erf(x) + libdevice.pow(x * x, x)"
    body += " + libdevice.log1p(x * x) + libdevice.fast_expf(x)"
    torch.testing.assert_close(compute(body), X.tanh() + X.erf() + (X * X).pow(X) + (X * X).log1p() + X.exp())
    with pytest.raises(Failed) as raised:
        compute("y = libdevice.norm3d(x, x, x)")
    assert raised.value.failure.verdict == "unverified"


def test_integers_wrap_and_divide_toward_zero(compute):
    whole = (X * 1000).int()
    expected = whole.div(7, rounding_mode="trunc") + whole.fmod(7) + whole * 2**30 + (whole >> 2)
    assert torch.equal(compute("y = x // 7 + x % 7 + x * 1073741824 + (x >> 2)", whole), expected)
    assert torch.equal(compute("y = x.to(tl.uint32) >> 31", whole), (whole < 0).int())


def test_atomics(compute):
    assert torch.equal(compute("tl.atomic_max(y_ptr + at * 0, x)")[0, 0], X.max())
    ones = torch.ones(16, 16, dtype=torch.bfloat16)
    assert compute("tl.atomic_add(y_ptr + at, x)", ones, grid=300)[0, 0] == 256  # bfloat16 cannot count further.
    tickets = compute("tl.store(y_ptr + 1 + tl.program_id(0), tl.atomic_add(y_ptr, 1))", X, torch.int32, grid=8)
    assert sorted(tickets.flatten()[:9].tolist()) == list(range(9))


def test_a_lock_works_and_a_wait_for_a_later_program_is_unverified(compute):
    lock = "while tl.atomic_cas(y_ptr, 0, 1) == 1:\n    pass\n"
    lock += "tl.store(y_ptr + 1, tl.load(y_ptr + 1) + 1)\ntl.atomic_xchg(y_ptr, 0)"
    assert compute(lock, X, torch.int32, grid=9)[0, 1] == 9
    with pytest.raises(Failed) as raised:
        compute("tl.atomic_add(y_ptr, 1)\nwhile tl.atomic_add(y_ptr, 0) < 2:\n    pass", X, torch.int32, grid=2)
    assert raised.value.failure.verdict == "unverified"


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_descriptors_pad_and_clip(compute, gpu):
    expected = torch.nn.functional.pad(X[11:, 4:], (0, 4, 0, 11))
    assert torch.equal(
        compute("y = extra.load([11, 4])", launch="TensorDescriptor.from_tensor(x, [16, 16])", gpu=gpu), expected
    )
    stored = compute("tl.make_tensor_descriptor(y_ptr, [n, 16], [16, 1], [16, 16]).store([0, 0], x)", gpu=gpu)
    assert torch.equal(stored, X * (torch.arange(16) < 5)[:, None])
    padded = compute("y = tl.make_tensor_descriptor(x_ptr, [n, 16], [16, 1], [16, 16], 'nan').load([0, 0])", gpu=gpu)
    assert torch.equal(padded.isnan().all(1), torch.arange(16) >= 5)


def test_a_misaligned_descriptor_faults(compute):
    with pytest.raises(Failed, match="16 bytes"):
        compute("y = tl.make_tensor_descriptor(x_ptr, [n, n], [n, 1], [16, 16]).load([0, 0])")


def test_reductions_and_scans_with_their_own_functions(compute):
    helpers = "@triton.jit\ndef chain(a, b, c, d):\n    return a * c, b * c + d\n"
    helpers += "@triton.jit\ndef times(a, b):\n    return a * b"
    expected = X.clone()
    for column in range(1, 16):
        expected[:, column] += 0.5 * expected[:, column - 1]
    torch.testing.assert_close(
        compute("_, y = tl.associative_scan((x * 0 + 0.5, x), 1, chain)", helpers=helpers), expected
    )
    torch.testing.assert_close(compute("y = x + tl.reduce(x, 0, times)[None, :]", helpers=helpers), X + X.prod(0))
    torch.testing.assert_close(compute("y = tl.cumsum(x, 0, reverse=True)"), X.flip(0).cumsum(0).flip(0))
    assert torch.equal(compute("y = tl.sort(x)"), X.sort().values)


def test_rearrangements(compute):
    body = (
        "a, b = tl.split(tl.trans(x).reshape(16, 8, 2))\ny = tl.gather(tl.join(b, a).reshape(16, 16), 15 - at // 16, 0)"
    )
    assert torch.equal(compute(body), X.t().reshape(16, 8, 2).flip(2).reshape(16, 16).flip(0))


def test_programs_in_one_batch_take_their_own_paths(compute):
    body = """p = tl.program_id(0)
if p == 3:
    return
total = 0
for i in range(p, 0, -1):
    total += i
steps = 0
while steps * steps < p:
    steps += 1
if p % 2 == 0:
    total += 100 * steps
else:
    total -= 1000
tl.store(y_ptr + p, total)"""
    assert compute(body, X, torch.int32, grid=7).flatten()[:7].tolist() == [0, -999, 203, 0, 210, -985, 321]


def test_a_table_of_addresses_reaches_its_tensors(compute):
    table = "torch.tensor([x.data_ptr()], device='cuda')"
    assert torch.equal(compute("y = tl.load(tl.load(extra).to(tl.pointer_type(tl.float32)) + at)", launch=table), X)


def test_inline_ptx_packs_its_operands_and_gives_several_results(compute):
    body = r"""bytes = (x * 40).to(tl.int8)
low, both = tl.inline_asm_elementwise(
    "{ .reg .b32 t; and.b32 t, $3, 0x0f0f0f0f;\n lop3.b32 $0, t, 0x10101010, 0, 0xfc;"
    "prmt.b32 $1, $3, 0, 0x9180; prmt.b32 $2, $3, 0, 0xb3a2; }",
    "=r,=r,=r,r", [bytes], (tl.int8, tl.int16), True, 4,
)
y = low.to(tl.int32) * 1000 + both"""
    given = (X * 40).to(torch.int8).int()
    assert torch.equal(compute(body, dtype=torch.int32), (given & 15 | 16) * 1000 + given)


def test_inline_tanh_is_as_coarse_as_the_instruction(compute):
    y = compute('y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)')
    assert 2**-14 < ((y - X.tanh()) / X.tanh()).abs().max() <= 2**-11
