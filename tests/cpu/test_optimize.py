"""`optimize`, from a script to a package, and that package's real kernels in Triton's interpreter."""

import copy
import functools
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import FIXTURES, changed, cli, environment

import workbench
from workbench.errors import UserError
from workbench.optimizing import api, capture, measuring, packing
from workbench.optimizing.parity import BUDGET

DECODER = FIXTURES / "models" / "decoder.py"
SCRIPT = runpy.run_path(str(DECODER))
TOKENS = torch.randint(96, (3, 3), generator=torch.Generator().manual_seed(0))
WRONG = "dout * gate * sigmoid", "dout * gate"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimized")
    result = cli("optimize", DECODER, "--package", "my-kernels", "--effort", "quick", "--json", cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder, result.data


def model_of():
    torch.manual_seed(0)
    return SCRIPT["Decoder"](layers=1)


def gradients(model, forward=None):
    model.zero_grad()
    SCRIPT["loss_of"](model if forward is None else forward, TOKENS).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.slow
def test_a_script_becomes_a_package(made, monkeypatch, tmp_path, subtests):
    """The parts share one test, so that only one worker has to make the package."""
    folder, report = made
    uses = (the_patched_model, a_script_that_applies_it, the_loss_curve, compiled_and_checkpointed)
    for check in (the_report, *uses, planted_faults, on_a_gpu):
        with subtests.test(check.__name__), monkeypatch.context() as patches:
            patches.chdir(folder)
            patches.setenv("TRITON_INTERPRET", "1") if check in uses else None
            with packing.imported(folder / "my-kernels" / "my_kernels") as package:
                check(report=report, package=package, monkeypatch=patches, tmp_path=tmp_path)


def the_report(report, **_):
    assert (report["module"], report["evidence"], report["parity"]["ok"]) == ("my_kernels", "estimated", True)
    starts = {each["name"]: each["start"] for each in report["regions"] if each["applied"] and each["backward"]}
    shipped = {
        "add_rmsnorm": "",
        "linear_cross_entropy": "",
        **dict.fromkeys(["rmsnorm", "rope", "swiglu"], "_backward"),
    }
    assert starts == {name: f"kernels/{name}{suffix}" for name, suffix in shipped.items()}
    assert 2 * report["launches"]["after"] < report["launches"]["before"]
    assert report["step_us"]["after"] < report["step_us"]["before"]
    text = Path("my-kernels/README.md").read_text()
    assert all(f"(../{each['run']}/README.md)" in text for each in report["regions"]) and "Nothing was measured" in text
    assert "By estimate, the package is faster than eager PyTorch" in text
    alone = "import sys; sys.modules['workbench'] = None; import my_kernels.kernels.rope"
    subprocess.run([sys.executable, "-Bc", alone], check=True, cwd="my-kernels", env=environment())


def the_patched_model(package, **_):
    model = model_of()
    state, expected = copy.deepcopy(model.state_dict()), gradients(model)
    handle = package.apply(model)
    torch.testing.assert_close(gradients(model), expected)
    assert {name: each["kernel"] for name, each in handle.stats().items()}["rmsnorm"] == 2
    assert all(each["kernel"] and not each["fallback"] for each in handle.stats().values())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.norm.gain)
    torch.testing.assert_close(gradients(twin), expected)
    handle.remove()
    before = handle.stats()
    gradients(model)
    assert handle.stats() == before


def a_script_that_applies_it(package, tmp_path, **_):
    (script := tmp_path / "applies.py").write_text(
        f"import runpy, {package.__name__} as kernels, torch\n"
        f"model = runpy.run_path({str(DECODER)!r})['Decoder'](layers=1)\n"
        "kernels.apply(model)\nmodel(torch.ones(1, 2).long()).sum().backward()"
    )
    model = capture.of_a_script(script, []).model
    assert not any("forward" in vars(each) for each in model.modules()) and package.apply(model).patches


def the_loss_curve(package, **_):
    def curve(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(20):
            optimizer.zero_grad()
            (loss := SCRIPT["loss_of"](model, TOKENS[:1])).backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses, dtype=torch.float64)

    package.apply(model := model_of())
    ours, own, exact = curve(model), curve(model_of()), curve(model_of().double())
    assert ours[-1] < ours[0] / 2 and (ours - exact).norm() <= BUDGET * max((own - exact).norm(), 2**-24 * exact.norm())


def compiled_and_checkpointed(package, **_):
    model = model_of()
    expected, handle = gradients(model), package.apply(model)
    torch.testing.assert_close(gradients(model, torch.compile(model, fullgraph=True, backend="aot_eager")), expected)
    assert handle.stats()["swiglu"]["kernel"] == 1  # The backward pass did not run the forward one again.
    model.checkpoints = True
    torch.testing.assert_close(gradients(model), expected)
    assert handle.stats()["rope"]["kernel"] == 3
    torch.testing.assert_close(gradients(model, torch.compile(model, fullgraph=True, backend="aot_eager")), expected)


def planted_faults(monkeypatch, tmp_path, **_):
    copied = shutil.copytree("my-kernels", tmp_path / "my-kernels")
    assert api.check(DECODER, ["1"], copied).ok
    kernel = copied / "my_kernels" / "kernels" / "swiglu.py"
    right = kernel.read_text()
    kernel.write_text(right.replace("at < size", "at < size // 64 * 64"))  # Right for an even number of rows.
    found = api.check(DECODER, ["1"], copied)
    assert not found.ok and "swiglu.py has been edited, and the judge's verdict on it is `wrong`" in found.reason
    kernel.write_text(changed(right, *WRONG))
    found = api.check(DECODER, ["1"], copied)
    assert not found.ok and "the gradient of blocks.0.up.weight" in found.reason
    with pytest.raises(UserError, match=r"swiglu\.py has been edited.*--check"):
        workbench.optimize(DECODER, package=copied)

    # A kernel that the judge had let through is dropped, and the others stay. The runs are not made again.
    monkeypatch.setattr(
        packing, "relocate", lambda text, *rest, whole=packing.relocate: whole(text, *rest).replace(*WRONG)
    )
    runs, result = (
        sorted(Path("results").iterdir()),
        workbench.optimize(DECODER, ["1"], package=tmp_path / "fewer", effort="quick"),
    )
    assert [each.name for each in result.regions if not each.applied] == ["swiglu"] and result.parity.ok
    assert not (tmp_path / "fewer/fewer/kernels/swiglu.py").exists() and sorted(Path("results").iterdir()) == runs


def on_a_gpu(package, monkeypatch, **_):
    """A stand-in clock, on which each call of a kernel saves a second, but each of RoPE's costs one."""
    step, handles, clock = capture.of_examples(model_of(), TOKENS[:1, :1]), [], [0.0]

    def synchronize():
        for name, kernel in handles[-1].kernels.items():
            clock[0] += kernel.calls * (1 if name == "rope" else -1)

    def apply(names, whole=api._applier(package, step)):  # noqa: B008
        handles.append(whole(names))
        return handles[-1]

    for name, value in {
        "synchronize": synchronize,
        "reset_peak_memory_stats": int,
        "max_memory_allocated": int,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(measuring, "time", type("Clock", (), {"perf_counter": functools.partial(sum, clock)}))
    monkeypatch.setattr(measuring, "BLOCKS", 1)
    assert measuring.helping(step, apply, ["swiglu", "rope"]) == ["swiglu"]


class Counting(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x) * torch.nn.functional.silu(OUTSIDE)).tanh()


OUTSIDE = torch.ones(4)


def test_a_model_with_nothing_to_gain_or_to_trace_stays_as_it_was(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), Counting(4, 4))
    result = workbench.optimize(model, torch.randn(2, 4), package=tmp_path / "nothing", out=tmp_path / "results")
    assert (result.package, result.regions, result.launches.after, list(tmp_path.iterdir())) == (
        None,
        [],
        result.launches.before,
        [],
    )
    assert "neither its argument nor its module's" in result.omissions[0]
    assert all(each.grad is None for each in model.parameters()) and "forward" not in vars(model[2])


@pytest.mark.parametrize(
    ("name", "words"),
    [("torch", "would hide"), ("1st", "cannot name"), ("taken", "not an empty folder"), ("run", "would find")],
)
def test_a_bad_folder_is_refused_before_the_script_runs(tmp_path, name, words):
    (tmp_path / "taken").mkdir()
    (script := tmp_path / "taken" / "run.py").write_text("raise SystemExit(3)")
    with pytest.raises(UserError, match=words):
        workbench.optimize(script, package=tmp_path / name)
    assert list(tmp_path.rglob("*")) == [script.parent, script]
