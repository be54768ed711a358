"""Runs a script until it has shown one step of its model, and returns that step."""

import contextlib
import gc
import os
import random
import sys
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from workbench.errors import UserError
from workbench.optimizing import cpu_products
from workbench.optimizing.runtime.applying import SWITCH
from workbench.optimizing.steps import Earlier, ModelCall, ModelStep, TorchDefaults, snapshot, tensors_in
from workbench.profiling.recording import private
from workbench.profiling.recording.lines import place_of_error
from workbench.profiling.recording.recorder import Enough
from workbench.text import one_line

CALLS_KEPT = 2  # For a model that generates, the prompt and the first token after it.
MOST_CALLS_BEFORE_TRAINING = 200


class StepWatcher(TorchFunctionMode):
    """Keeps the outermost module's calls, and the operators that lead from its results to a backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.step: ModelStep | None = None
        self._depth = self._calls = 0
        self._latest: ModelStep | None = None
        self._tensors: list[torch.Tensor] = []
        self._in_the_model = contextlib.ExitStack()

    def before(self, module: torch.nn.Module, args: tuple) -> None:
        is_model = not self._depth and next(module.parameters(), None) is not None
        if is_model and not (self._latest and self._follows(args)):
            self._depth, self._tensors = 1, []
            autocast = _autocast((device := next(module.parameters()).device).type)
            call = ModelCall(snapshot(args), snapshot(_keywords_of_the_call()), autocast, torch.is_grad_enabled())
            self._latest = ModelStep(module, [call])
            self._in_the_model.enter_context(cpu_products.on(device))
        elif self._depth:
            self._depth += 1

    def _follows(self, args: tuple) -> bool:
        """Whether this is a loss with parameters, or a head, that is given the model's results."""
        return any(each.requires_grad and self._number(each) is not None for each in tensors_in(args))

    def after(self, module: torch.nn.Module, args: tuple, result: Any) -> None:
        if not self._depth:
            return
        self._depth -= 1
        if not self._depth:
            self._in_the_model.close()
        if self._depth or result is None or self._latest is None:
            return
        self._tensors, self._calls = tensors_in(result), self._calls + 1
        if self.step is None or _size(module) > _size(self.step.model):
            self.step = ModelStep(module, [])
        if module is self.step.model and len(self.step.calls) < CALLS_KEPT:
            self.step.calls += self._latest.calls
        if len(self.step.calls) == CALLS_KEPT and (self._calls > MOST_CALLS_BEFORE_TRAINING or not _may_train()):
            raise Enough

    def _number(self, tensor: torch.Tensor) -> int | None:
        return next((number for number, each in enumerate(self._tensors) if each is tensor), None)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs)) if self._tensors and self._latest and not self._depth else []
        if not any(each.requires_grad and self._number(each) is not None for each in given):
            return func(*args, **kwargs)
        assert self._latest is not None
        call = self._latest.calls[0]
        if func in (torch.Tensor.backward, torch.autograd.backward):
            call.loss, self.step = self._number(given[0]), self._latest
            raise Enough
        result = func(*args, **kwargs)
        if any(each.requires_grad for each in tensors_in(result)):

            def noted(tensor: torch.Tensor) -> Any:
                return tensor.detach().clone() if (number := self._number(tensor)) is None else Earlier(number)

            call.tail.append(
                (func, tree_map_only(torch.Tensor, noted, (args, kwargs)), _autocast(given[0].device.type))
            )
            self._tensors += tensors_in(result)
        return result


def of_a_script(script: Path, arguments: list[str]) -> ModelStep:
    """Runs the script in this process. It ends at its first backward pass, so it has neither trained nor saved."""
    watcher, before, defaults = StepWatcher(), (sys.argv, Path.cwd()), TorchDefaults.now()
    sys.argv = [str(script), *arguments]
    switch, os.environ[SWITCH] = os.environ.get(SWITCH, ""), "0"  # The script may already apply a package.
    sys.path.insert(0, str(script.resolve().parent))
    random.seed(0)  # A resumed command must see the same batch, whose sizes are part of each problem.
    numpy.random.seed(0)
    torch.manual_seed(0)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            register_module_forward_pre_hook(watcher.before),
            register_module_forward_hook(watcher.after, always_call=True),
            torch.compiler.set_stance("force_eager"),
            watcher,
        ):
            code = compile(script.read_bytes(), str(script.resolve()), "exec")
            exec(code, {"__name__": "__main__", "__file__": str(script.resolve())})
    except Enough:
        pass
    except SystemExit as error:
        if error.code:
            remedy = "Check the arguments after --" if arguments else "If it needs arguments, give them after --"
            raise UserError(f"{script} exited with {one_line(repr(error.code))}. {remedy}.") from None
    except Exception as error:
        place = place_of_error(error)
        raise UserError(
            f"{script} failed{f' at {place}' if place else ''} with {type(error).__name__}: "
            f"{one_line(str(error), 500).rstrip('.')}. Run it with python alone to see more."
        ) from None
    finally:
        sys.argv, os.environ[SWITCH] = before[0], switch
        os.chdir(before[1])
        defaults.restore()
    if watcher.step is None:
        raise UserError(f"{script} called no torch.nn.Module that has parameters, so there is no model to optimise.")
    watcher.step.model = getattr(watcher.step.model, "_orig_mod", watcher.step.model)
    return watcher.step


def of_examples(model: torch.nn.Module, example_inputs: Any) -> ModelStep:
    """A model in training mode is trained on its first scalar result, or else on the mean square of its first."""
    if not isinstance(model, torch.nn.Module):
        raise UserError(f"Give a torch.nn.Module, not {one_line(repr(model), 60)}.")
    is_named = hasattr(example_inputs, "keys")
    args = () if is_named else tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    step = ModelStep(model, [])
    learns = model.training and torch.is_grad_enabled() and any(each.requires_grad for each in model.parameters())
    call = ModelCall(
        snapshot(args), snapshot(dict(example_inputs) if is_named else {}), _autocast(step.device.type), learns
    )
    step.calls.append(call)
    try:
        with step.leaving_no_trace():
            results = step.run()
    except Exception as error:
        raise UserError(
            f"The model fails on the example inputs: {type(error).__name__}: {one_line(str(error), 300)}"
        ) from None
    learning = [number for number, each in enumerate(results) if each.requires_grad]
    call.loss = next((number for number in learning if not results[number].dim()), None)
    if learning and call.loss is None:
        call.tail, call.loss = [(_mean_square, ((Earlier(learning[0]),), {}), None)], len(results)
    return step


def _mean_square(result: torch.Tensor) -> torch.Tensor:
    return result.square().mean()


def _keywords_of_the_call() -> dict[str, Any]:
    """Returns the keywords of the module's call whose hook is running. A global hook is not given them."""
    frame: Any = sys._getframe()
    while frame.f_code is not private.MODULE_CALL:
        frame = frame.f_back
    return frame.f_locals["kwargs"]


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _size(module: torch.nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _may_train() -> bool:
    return any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects())
