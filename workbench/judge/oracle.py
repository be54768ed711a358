"""Draws a case's inputs and computes the expected results, which never reach a candidate's process."""

import contextlib
import functools
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from workbench.errors import DeviceError, ProblemError
from workbench.harness import wire
from workbench.harness.gpu_lock import GpuLock
from workbench.judge import chunks, compare, masks, ties, values
from workbench.judge.budget import FLOAT32_EPS, TF32_EPS, Yardstick, gradient_scale
from workbench.judge.cases import LONG, SMALL, Case, Cases
from workbench.judge.compare import Expected
from workbench.problems import gradients
from workbench.problems.mistakes import blame
from workbench.problems.modes import Mode
from workbench.problems.problem import Problem, as_outputs
from workbench.records import keeps_libraries
from workbench.text import format_shape

CHAIN_ULPS = 8
"""The rounding error of one operator in a chain, in ULPs. A mean or an approximate function has several."""
PIECE_BYTES = {"cpu": 2**30, "cuda": 8 * 2**30}


@dataclass(frozen=True)
class OracleResult:
    inputs: list[Any]
    """The case's inputs, on the CPU, in shared memory that child processes map."""
    expected: list[Expected]
    """The expected outputs, followed by the arguments that are written in place."""
    gradients: tuple[str, ...] = ()
    """The names of the arguments whose gradients are the last of the outputs."""

    @property
    def is_on_gpu(self) -> bool:
        """Whether results are compared on the GPU, which needs its lock. Only those of large cases are."""
        return self.expected[0].exact.is_cuda


class _InFloat64(Mode):
    """Promotes the casts and the constants inside a reference to float64. They would otherwise keep it in float32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return _widen(result) if "device" in kwargs else result


class _Rounding(Mode):
    """Perturbs the result of every operator by about one rounding error."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self._eps = eps

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result if func.is_view or func._schema.is_mutable else tree_map(self._move, result)

    def _move(self, x: Any) -> Any:
        return x.addcmul(x, torch.randn_like(x, dtype=torch.float32), value=self._eps) if is_float(x) else x


def _widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    return value.double() if is_float(value) else value


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class Oracle:
    def __init__(self, problem: Problem, cases: Cases, *, seed: int, device: str, lock: GpuLock | None = None) -> None:
        self.problem, self.cases, self.device = problem, cases, device
        self.gpu_lock = lock or GpuLock(None)
        self.mutates = problem.positions(problem.mutates)
        self._reference = problem.step(problem.reference)
        self._seed, self._lock = seed, threading.RLock()
        self._answers: dict[Case, OracleResult | str] = {}
        self._shared = wire.SharedMemory.create()
        self._splits = functools.cache(self._find_splits)

    def answer(self, case: Case, *, keep: bool = True) -> OracleResult | str:
        """Returns the case's inputs and expected results, or a string that says why the case is dropped."""
        if case in self._answers:
            return self._answers[case]
        with self.seeded(case):
            answer = self._answers.get(case) or self._work_out(case, self._shared if keep else None)
            if keep:
                self._answers[case] = answer
            return answer

    @contextlib.contextmanager
    def seeded(self, key: object) -> Iterator[None]:
        """Seeds PyTorch's RNG and sets TF32. Both are global, so one thread at a time uses them, and restores them."""
        with self._lock, self.gpu_lock, torch.random.fork_rng(devices=[]), torch.no_grad():
            seed = zlib.crc32(repr((self._seed, key)).encode())
            (torch.default_generator.manual_seed if self.device == "cpu" else torch.manual_seed)(seed)
            before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, self.problem.tf32
            try:
                yield
            finally:
                torch.backends.cudnn.allow_tf32 = before
                if self.device == "cuda":  # Other jobs on this GPU need the memory.
                    torch.cuda.empty_cache()

    def draw(self, case: Case) -> list[Any]:
        # Each tensor gets memory of its own, so that changing one leaves the others, and the user's, alone.
        inputs = [wire.moved(value, self.device) for value in self.problem.make_inputs(case.shape, self.device)]
        if case.values == values.MASKED:
            masks.apply(inputs, self.cases.maskable)
        else:
            values.apply(case.values, [inputs[position] for position in self.varied(inputs)])
        return inputs

    def varied(self, inputs: list[Any]) -> list[int]:
        kept = self.problem.positions([*self.problem.keep, *self.problem.buffers])
        return [position for position, value in enumerate(inputs) if is_float(value) and position not in kept]

    def own(self, inputs: list[Any]) -> list[torch.Tensor]:
        """Returns PyTorch's own results, in the dtype of the inputs."""
        return self._results([each.clone() if isinstance(each, torch.Tensor) else each for each in inputs])

    def _results(self, copies: list[Any]) -> list[torch.Tensor]:
        return as_outputs(self._reference(*copies)) + [copies[position] for position in self.mutates]

    def exact(self, inputs: list[Any], jitter: float = 0.0, shift: float = 0.0) -> list[torch.Tensor]:
        """Returns float64 results. `jitter` moves each input at random, and `shift` upwards, relative to its size."""
        wide = [_widen(each) for each in inputs]
        for position in self.varied(inputs) if jitter or shift else []:
            x = wide[position]
            noise = torch.rand_like(x, dtype=torch.float32 if x.numel() > LONG.elements else x.dtype)  # For speed.
            moved = noise.double().mul_(2 * jitter).add_(shift - jitter)
            wide[position] = moved.mul_(x.abs().nan_to_num_(0, 0)).add_(x)
        with _InFloat64():
            pairs = zip(wide, inputs, strict=True)
            return self._results([new.clone() if new is old and torch.is_tensor(old) else new for new, old in pairs])

    def _own_nearby(self, inputs: list[Any]) -> list[torch.Tensor]:
        """Returns PyTorch's results on float32 inputs moved by an ULP or two, where intermediates round differently."""
        moved = list(inputs)
        for position in self.varied(inputs):
            if (x := inputs[position]).dtype == torch.float32:
                moved[position] = x * (1 + 2 * FLOAT32_EPS * (2 * torch.rand_like(x) - 1))
        return self.own(moved)

    def _work_out(self, case: Case, shared: wire.SharedMemory | None) -> OracleResult | str:
        try:
            inputs = self.draw(case)
            expected = self.expect(case, inputs)
        except torch.OutOfMemoryError:  # Other jobs may hold the memory, so the case must not count as dropped.
            raise DeviceError(
                f"The GPU has no room to work out the answer at {format_shape(case.shape)}. Free its memory, or use "
                "fewer --jobs or a smaller shape."
            ) from None
        except Exception as error:
            return blame(error, self.problem.file)
        if isinstance(expected, str):
            return expected
        if self.device == "cuda" and self.cases.affordable(case.shape, LONG):
            expected = [each.on_cpu() for each in expected]
        wanted = gradients.wanted_of(inputs) if self.problem.backward else []
        return OracleResult(
            [wire.moved(each, "cpu", shared) for each in inputs], expected, tuple(map(self.problem.name_of, wanted))
        )

    def run(self, function: chunks.Function, case: Case, inputs: list[Any]) -> list[torch.Tensor]:
        if self.cases.is_small(case.shape):
            return function(inputs)
        return chunks.in_pieces(function, inputs, self._splits, PIECE_BYTES[self.device])

    def expect(self, case: Case, inputs: list[Any], *, drops: bool = True) -> list[Expected] | str:
        owns, exacts = self.run(self.own, case, inputs), self.run(self.exact, case, inputs)
        if not owns:
            raise ProblemError("the reference returns nothing, and `mutates` names no argument")
        if case.values != "given" and not all(exact.isfinite().all() for exact in exacts if is_float(exact)):
            return "the reference is not finite"
        eps = 2.0**-52 if self.problem.dtype == torch.float64 else TF32_EPS if self.problem.tf32 else FLOAT32_EPS
        is_chain = keeps_libraries(self.problem.allow)
        draws = 2 if self.cases.affordable(case.shape, SMALL) and not is_chain else 1
        jittered = [each for _ in range(draws) for each in self._jittered(case, inputs, 2 * eps)]
        if is_chain:  # A later step may magnify an earlier one's rounding, in ways that moving the inputs does not.
            with _Rounding(eps if self.problem.tf32 else CHAIN_ULPS * eps):
                jittered.append(self.run(self.exact, case, inputs))
        rankings, others = self._in_both_orders(case, inputs)
        jittered += others
        # On a few elements PyTorch may be lucky where a sum cancels, so its typical error is simulated as well.
        unlucky = []
        if min(own.numel() for own in owns) < compare.ROW_ELEMENTS:
            input_eps = max([2 * eps, *(torch.finfo(inputs[position].dtype).eps for position in self.varied(inputs))])
            unlucky = [each for _ in range(3) for each in self._jittered(case, inputs, input_eps)]
            unlucky.append(self.run(functools.partial(self.exact, shift=2 * eps), case, inputs))
            unlucky += [self.run(self._own_nearby, case, inputs) for _ in range(3)]
        ordinary = owns if case.values == "given" else self.run(self.own, case, self.draw(Case(case.sizes)))
        usual = case.at(self.cases.small[0].shape) if self.cases.small else case
        if usual != case and any(each.is_floating_point() and not each.float().any() for each in ordinary):
            # A result may cancel to nothing at a size of 1, as a loss over one class does. Its terms are still rounded.
            with contextlib.suppress(Exception):
                pairs = zip(ordinary, self.run(self.own, usual, self.draw(usual)), strict=True)
                ordinary = [
                    each if not each.is_floating_point() or each.float().any() else other for each, other in pairs
                ]
        largest_input = max(each.numel() for each in inputs if isinstance(each, torch.Tensor))
        most_terms = max(largest_input, self.cases.outline(case.shape).counted_flops / 2)
        quantises = self.cases.outline(case.shape).quantises
        scales = self._least_scales(case, inputs, owns, exacts, eps)

        expected = []
        for place, (own, exact) in enumerate(zip(owns, exacts, strict=True)):
            nearby = [
                [each[place] for each in some if each[place].shape == exact.shape] for some in (jittered, unlucky)
            ]
            terms = max(*case.shape.values(), most_terms / max(own.numel(), 1))
            yardstick = Yardstick(
                exact, own, ordinary[place], nearby[0], nearby[1], terms, eps, scales[place], quantises
            )
            if drops and yardstick.is_lost:
                return f"PyTorch's own result in {own.dtype} is lost"
            ranking = next((each for each in rankings if each.gives(others[0][place])), None)
            expected.append(replace(yardstick.expected(self.problem.tolerance), ranking=ranking))
        return expected

    def _in_both_orders(self, case: Case, inputs: list[Any]) -> tuple[list[ties.Ranking], list[list[torch.Tensor]]]:
        """Returns the reference's rankings that have equal keys, and its results with those in either order."""
        sketch = self.cases.outline(case.shape)
        if sketch.outputs is not None and not ties.RANKINGS & sketch.operators.keys():
            return [], []
        with ties.TieBreaker(highest_first=False) as breaker:
            first = self.run(self.exact, case, inputs)
        if not breaker.tied:
            return [], []
        with ties.TieBreaker(highest_first=True):
            return breaker.tied, [first, self.run(self.exact, case, inputs)]

    def _least_scales(
        self, case: Case, inputs: list[Any], owns: list[torch.Tensor], exacts: list[torch.Tensor], eps: float
    ) -> list[float]:
        """Returns the lower bound on the row scale of each result, which is 0 for all but gradients."""
        if not self.problem.backward:
            return [0.0] * len(exacts)
        rounded = None
        if self.cases.affordable(case.shape, SMALL):
            with _Rounding(eps):
                rounded = self.exact(inputs)
        first = len(exacts) - len(gradients.wanted_of(inputs))
        return [0.0] * first + [
            gradient_scale(exacts[place], rounded[place] if rounded else None, owns[place].dtype)
            for place in range(first, len(exacts))
        ]

    def _jittered(self, case: Case, inputs: list[Any], jitter: float) -> list[list[torch.Tensor]]:
        """Returns exact results for jittered inputs. Integer results get both signs of the jitter, to show any tie."""
        state = int(torch.randint(2**31, ()))
        results = []
        for sign in (1, -1):
            with self.seeded(state):
                results.append(self.run(functools.partial(self.exact, jitter=sign * jitter), case, inputs))
            if all(map(is_float, results[0])):
                break
        return results

    def _find_splits(self) -> list[chunks.Split]:
        base, found = self.cases.small[0], []
        with self.seeded("splits"):
            for axis, size in base.sizes:
                longer = self.cases.legal(base.shape | {axis: 2 * size})
                if axis not in self.problem.fixed and longer == base.shape | {axis: 2 * size}:
                    found.append(chunks.find_split(self.exact, self.draw(base), self.draw(base.at(longer))))
        return [split for split in found if split]
