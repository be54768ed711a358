"""Finds where a program's steps end: after an optimizer's step, or failing that, after a call of the top module."""

import gc
import os
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from workbench.profiling.recording import private

COMPETING_CALLS = 3


class StepFinder:
    """Detects steps with hooks, and calls `on_new_guess` if its guess changes, as when training follows evaluation."""

    def __init__(self, on_step: Callable[[], None], on_new_guess: Callable[[], None]) -> None:
        self.description, self.in_optimizer, self.is_manual = "", False, False
        self._on_step, self._on_new_guess = on_step, on_new_guess
        self._home = (os.getpid(), threading.get_ident())
        self._leader: Callable[[], Any] = lambda: None
        self._steps, self._competitors = 0, Counter[int]()
        self._inner = weakref.WeakSet[torch.nn.Module]()
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        self._module_hook = register_module_forward_hook(self._after_module)
        # These hooks stay until close(), because PyTorch cannot remove an optimizer hook from inside one.
        self._optimizer_hooks = [
            register_optimizer_step_pre_hook(private.uncompiled(self._before_optimizer)),
            register_optimizer_step_post_hook(private.uncompiled(self._after_optimizer)),
        ]

    def give_way(self) -> None:
        """Stops detecting steps, because the program marks its own."""
        self.description, self.is_manual = "step()", True
        self._module_hook.remove()

    def close(self) -> None:
        for hook in (self._module_hook, *self._optimizer_hooks):
            hook.remove()

    def may_yet_train(self) -> bool:
        """Returns whether the steps so far are calls of a module although an optimizer exists."""
        is_guess = isinstance(self._leader(), torch.nn.Module)
        return is_guess and any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects())

    def _before_optimizer(self, *_: Any) -> None:
        self.in_optimizer = True

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.in_optimizer = False
        if not self.is_manual and self._home == (os.getpid(), threading.get_ident()):
            self._module_hook.remove()
            if isinstance(self._leader(), torch.nn.Module):
                self._leader = lambda: None
            self._count(optimizer, f"{type(optimizer).__name__}.step()")

    def _after_module(self, module: torch.nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling() or module in self._inner:
            return
        if self._home != (os.getpid(), threading.get_ident()):
            return
        # Losses and transforms have no parameters.
        if module is self._leader() or (_is_outermost(module) and next(module.parameters(), None) is not None):
            self._count(module, f"a call of {type(module).__name__}")
        else:
            self._inner.add(module)

    def _count(self, who: object, description: str) -> None:
        """Counts a step. If several callers alternate (a GAN), the first defines steps, unless it was only set-up."""
        if who is not self._leader():
            self._competitors[id(who)] += 1
            if self._leader() is not None and (
                self._competitors[id(who)] < COMPETING_CALLS or self._steps >= COMPETING_CALLS
            ):
                return
            self._leader, self._steps, self.description = weakref.ref(who), 0, description
            self._on_new_guess()
        self._competitors.clear()
        self._steps += 1
        self._on_step()


def _is_outermost(module: torch.nn.Module) -> bool:
    frame: Any = sys._getframe()
    while frame and not (frame.f_code is private.MODULE_CALL and frame.f_locals["self"] is not module):
        frame = frame.f_back
    return frame is None
