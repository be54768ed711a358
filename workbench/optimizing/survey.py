"""Runs a step, and notes what each expression of each module's `forward` does, and which layer feeds a loss."""

import dis
import functools
import sys
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.optimizing import operators
from workbench.optimizing.operators import Nature
from workbench.optimizing.runtime import logits
from workbench.optimizing.runtime.patching import forward_of
from workbench.optimizing.steps import ModelStep

_TORCH = str(Path(torch.__file__).parent) + "/"
_BLOCKS = (torch.nn.TransformerEncoderLayer, torch.nn.TransformerDecoderLayer)
"""PyTorch's own modules are single operators or containers, but for these."""
Span = tuple[int, int, int, int]
"""An expression's first and last line, and its first and last column."""


@dataclass
class Expression:
    nature: Nature = "nothing"
    is_a_module: bool = True
    """Whether all its work is in another forward that can be rewritten."""


class Head(NamedTuple):
    """An output projection whose logits go to a cross-entropy."""

    module: str
    rows: int
    weight: torch.Tensor
    dtype: torch.dtype


class ForwardSurvey(TorchFunctionMode):
    def __init__(self, step: ModelStep, tally: AbstractContextManager) -> None:
        super().__init__()
        forwards = ((getattr(forward_of(each), "__code__", None), each) for each in step.model.modules())
        self.hosts = {
            code: each
            for code, each in forwards
            if code and (not code.co_filename.startswith(_TORCH) or isinstance(each, _BLOCKS))
        }
        self.expressions: dict[CodeType, dict[Span, Expression]] = defaultdict(lambda: defaultdict(Expression))
        self.heads: list[Head] = []
        self._projections, self._logits = dict[int, str](), WeakIdKeyDictionary()
        for path, module in step.model.named_modules():
            if type(module) is torch.nn.Linear and module.bias is None and path:
                self._projections[id(module.weight)] = path
        with step.leaving_no_trace(), tally, self:
            step.run()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._follow_logits(func, args, result)
        if (nature := operators.nature(func, args, kwargs or {}, result)) == "nothing":
            return result
        frame: Any = sys._getframe(1)
        is_within = False
        while frame:
            if frame.f_code in self.hosts:
                each = self.expressions[frame.f_code][_positions(frame.f_code)[frame.f_lasti // 2]]
                each.nature = max(each.nature, nature, key=operators.ORDER.index)
                each.is_a_module, is_within = each.is_a_module and is_within, True
            if nature != "writes" and _has_effects(frame.f_code):
                nature = "opaque"
            frame = frame.f_back
        return result

    def _follow_logits(self, func: Any, args: tuple, result: Any) -> None:
        name = getattr(func, "__name__", "")
        if name == "linear" and len(args) > 1 and id(args[1]) in self._projections and result.requires_grad:
            self._logits[result] = Head(self._projections[id(args[1])], 0, args[1], result.dtype)
        elif args and torch.is_tensor(args[0]) and (head := self._logits.get(args[0])):
            if name in logits.KEEPS_ROWS and result.shape[-1:] == head.weight.shape[:1]:
                self._logits[result] = head
            elif name == "cross_entropy" and args[0].dim() == 2:
                self.heads.append(head._replace(rows=len(args[0])))


@functools.cache
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())


@functools.cache
def _has_effects(code: CodeType) -> bool:
    """Whether skipping a function of the model's could lose a change, or its work depends on the training mode."""
    stores = any(each.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR") for each in dis.get_instructions(code))
    return not code.co_filename.startswith(_TORCH) and (stores or "training" in code.co_names)
