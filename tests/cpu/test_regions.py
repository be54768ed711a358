"""Finding a model's regions, and calling them from its rewritten forwards. PyTorch stands in for the kernels."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import FIXTURES
from torch import nn

from workbench.errors import UserError
from workbench.hardware.detect import choose_target
from workbench.optimizing import capture, ranking
from workbench.optimizing.runtime import applying
from workbench.optimizing.runtime.kernels import Kernel
from workbench.optimizing.steps import TorchDefaults
from workbench.problems.load import load_file
from workbench.records import quiet

DECODER = FIXTURES / "models" / "decoder.py"


def ranked(step):
    return ranking.rank(step, choose_target("h100"), quiet)


def patched(model, found):
    observation, more = found.observation, {"configs": [{"sizes": [1], "config": {}}], "allocator": False}
    spec, forwards = observation.patches(observation.regions)
    kernels = {
        each.name: Kernel(each.spec | more, lambda each=each: each.reference, on_cpu=True)
        for each in observation.regions
    }
    return applying.apply(model, spec, kernels, lambda file: (forwards[file], file))


def test_a_scripts_regions_are_those_that_an_expert_would_choose(tmp_path):
    found = ranked(capture.of_a_script(DECODER, ["3"]))
    expected = {"rmsnorm": 4, "add_rmsnorm": 3, "rope": 3, "swiglu": 3, "linear_cross_entropy": 1}
    assert {each.name: each.calls for each in found.shares if each.backward} == expected
    written = ranking.write_problems(found, tmp_path)
    assert [each.weight for each in written] == sorted((each.weight for each in written), reverse=True)
    assert all(load_file(each.file).backward for each in written) and len(written) == 5


class Layer(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        self.inner, self.norm, self.eps = nn.Linear(8, 8), nn.LayerNorm(8), eps
        self.register_buffer("table", torch.randn(16, 8))


class Residual(Layer):
    def forward(self, x, scale=2):
        return self.norm(x + scale * self.inner(x))


class ByMethod(Layer):
    def normed(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.normed(self.inner(x))


class WithTable(Layer):
    def forward(self, x):
        return torch.tanh(self.inner(x) * self.table[: x.shape[1]])


class AcrossTheLength(Layer):
    def forward(self, x):
        x = self.inner(x)
        return (x - x.mean(-2, keepdim=True)).relu()


class Halves(Layer):
    def forward(self, x):
        first, second = self.inner(x).chunk(2, -1)
        return self.inner(torch.cat([F.gelu(first) * 2, first], -1)) @ torch.cat([second, second], -1).mT @ x


class WritesBetween(Layer):
    def forward(self, x):
        x = self.inner(x)
        doubled = x.sigmoid() * 2
        x.data.mul_(3)
        return doubled.exp() + x


class Branching(Layer):
    def forward(self, x, extra=None):
        x = x + self.inner(x)
        if extra is not None:
            x = x * extra
        normed = self.norm(x)
        return self.inner(normed)


class BySize(Layer):
    def forward(self, x):
        y = self.inner(x)
        return y.tanh() / x.shape[1]


@pytest.mark.parametrize(
    "kind", [Residual, ByMethod, WithTable, AcrossTheLength, Halves, WritesBetween, Branching, BySize]
)
def test_a_patched_model_gives_the_same_at_other_sizes(kind):
    model = nn.Sequential(kind(), kind(eps=1e-4)).eval()
    found, original, x = (
        ranked(capture.of_examples(model, torch.randn(1, 5, 8))),
        copy.deepcopy(model),
        torch.randn(3, 7, 8),
    )
    with torch.no_grad(), patched(model, found) as handle:
        torch.testing.assert_close(model(x), original(x), rtol=1e-4, atol=1e-5)
    stats = handle.stats().values()
    if kind is BySize:  # Its sizes come from a tensor that a kernel would not be given.
        assert not stats and "BySize" in next(iter(found.observation.left_out))
    else:
        assert stats and all(each["kernel"] and not each["fallback"] for each in stats)
    assert not any("forward" in vars(each) for each in model.modules())


def test_other_settings_dtypes_and_hooks_go_to_pytorch_with_a_reason():
    model, x = Residual().eval(), torch.randn(2, 8)
    found, original = ranked(capture.of_examples(model, x)), copy.deepcopy(model)
    with torch.no_grad(), patched(model, found) as handle:
        assert torch.equal(model(x, scale=3), original(x, scale=3))
        with model.norm.register_forward_hook(lambda module, args, result: result * 0):
            assert not model(x).any()
        assert model.double()(x.double()).dtype == torch.float64
    (stats,) = handle.stats().values()
    assert (stats["kernel"], stats["fallback"], len(stats["reasons"])) == (0, 3, 3)
    with pytest.warns(UserWarning, match="not the kind of model"):
        patched(nn.Linear(2, 2), found)


def test_pytorchs_own_transformer_under_autocast():
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2, enable_nested_tensor=False
    )
    with torch.autocast("cpu", torch.bfloat16):
        found = ranked(capture.of_examples(model, torch.randn(2, 5, 16)))
    assert all(each.name.startswith("add_layernorm") for each in found.shares)
    assert sum(each.calls for each in found.shares) == 4
    assert {one.dtype for each in found.shares for one in each.arguments} == {torch.float32, torch.bfloat16}


def test_logits_that_are_read_are_computed_with_their_gradient():
    script = runpy.run_path(str(DECODER))
    found, model, tokens = ranked(capture.of_a_script(DECODER, [])), script["Decoder"](), torch.randint(96, (2, 5))
    original = copy.deepcopy(model)
    with patched(model, found):
        for each in (model, original):
            logits = each(tokens)
            (
                F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), ignore_index=3) + logits.square().mean()
            ).backward()
    torch.testing.assert_close(model.head.weight.grad, original.head.weight.grad)


@pytest.mark.parametrize("targets", [torch.arange(10), torch.full((10,), -100)], ids=["some", "all ignored"])
def test_the_loss_its_step_and_logits_read_after_it_are_pytorchs(targets):
    def trained(model):
        logits = model(tokens)
        (loss := F.cross_entropy(logits.flatten(0, 1), targets)).backward()
        torch.optim.SGD(model.parameters(), 1).step()
        return loss, logits + 0, model.head.weight

    script = runpy.run_path(str(DECODER))
    found, model, tokens = ranked(capture.of_a_script(DECODER, [])), script["Decoder"](), torch.randint(96, (2, 5))
    expected = trained(copy.deepcopy(model))
    with patched(model, found) as handle:
        torch.testing.assert_close(trained(model), expected, equal_nan=True)
    assert handle.stats()["linear_cross_entropy"]["kernel"] == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import sys\nraise ValueError(sys.argv[1])", "failed at run.py:2 with ValueError: --size"),
        ("raise SystemExit(3)", "exited with 3"),
        ("def f(:", "SyntaxError"),
        ("print(1)", "called no torch.nn.Module"),
    ],
)
def test_a_script_without_a_step_gets_one_message(tmp_path, source, cause):
    (tmp_path / "run.py").write_text(source)
    with pytest.raises(UserError, match=cause):
        capture.of_a_script(tmp_path / "run.py", ["--size"])


def test_under_autocast_a_norm_that_only_products_read_is_written_rounded():
    model, tokens = runpy.run_path(str(DECODER))["Decoder"](layers=1).eval(), torch.randint(96, (2, 5))
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = ranked(capture.of_examples(model, tokens)), model(tokens)
    dtypes = {each.name: [dtype for _, dtype in each.results] for each in found.shares if "norm" in each.name}
    assert dtypes == {"rmsnorm": [torch.bfloat16], "add_rmsnorm": [torch.float32, torch.bfloat16]}
    with torch.no_grad(), patched(model, found) as handle:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(model(tokens), expected)
        assert model(tokens).dtype == torch.float32
    assert handle.stats()["rmsnorm"] == {"kernel": 2, "fallback": 2, "reasons": {"autocast is not as it was tuned": 2}}


def test_a_chain_spans_a_branch_that_was_not_taken_and_the_branch_still_works():
    model, x = Branching().eval(), torch.randn(2, 8)
    found, expected = ranked(capture.of_examples(model, x)), model(x, extra=x)
    with torch.no_grad(), patched(model, found):
        assert [each.name for each in found.shares] == ["add_layernorm"] and torch.equal(model(x, extra=x), expected)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_scripts_global_settings_hold_for_its_model_alone(tmp_path, encoding, newline):
    settings = "torch.set_default_dtype(torch.float64); torch.set_grad_enabled(False)  # \xe9\n"
    calls = settings + "torch.backends.cuda.matmul.fp32_precision = 'tf32'\nDecoder()(torch.randint(9, (2, 4)))\n"
    source = DECODER.read_text().partition('if __name__ == "__main__"')[0] + calls
    (tmp_path / "run.py").write_text(source, encoding, newline=newline)
    before = TorchDefaults.now()
    found = ranked(capture.of_a_script(tmp_path / "run.py", []))
    assert {(each.arguments[0].dtype, each.backward) for each in found.shares} == {(torch.float64, False)}
    assert (len(found.shares), TorchDefaults.now()) == (4, before)


def test_a_16_bit_product_on_the_cpu_is_rounded_once_and_counted_as_it_was_called():
    layer = torch.nn.Linear(64, 8).bfloat16().eval()
    step = capture.of_examples(layer, x := torch.randn(4, 64).bfloat16())
    with torch.profiler.profile(record_shapes=True) as recording, step.leaving_no_trace():
        (found,) = step.run()
    assert torch.equal(found, F.linear(x.float(), layer.weight.float(), layer.bias.float()).bfloat16())
    assert any("addmm" in each.name and each.input_dtypes[0] == "float" for each in recording.events())
    assert ranked(step).eager.total.launches == 1
