"""Runs the PyTorch operators that a problem's `allow` admits, and notes what each of them would cost on a GPU."""

import re
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.costmodel import operator_work
from workbench.costmodel.cost_model import Workload
from workbench.costmodel.library import LibraryCall
from workbench.fault_attribution import on_behalf
from workbench.harness.child.allocations import Allocation, AllocationTracker, Violation
from workbench.languages.faults import NeedsGpu
from workbench.problems.outline import MAX_REAL_INTEGERS, matrix_flops

MAX_CONSTANT_ELEMENTS = 4096
"""The most values that a candidate may bring from the host, or under `torch` read there, at a time."""
LIBRARY_FUNCTIONS = re.compile(
    r"_*r?matmul_*|(add|badd|addb)?b?mm_?|(add)?mv_?|dot|linear|einsum|tensordot|_?(scaled|int|grouped)_mm"
    r"|convolution(_backward)?|conv(_transpose)?[123]d|scaled_dot_product_attention"
)
"""The functions that `library` admits, with whatever copies, biases and backward passes PyTorch does for them."""


class TorchCalls:
    def __init__(self, allocations: AllocationTracker) -> None:
        self.allocations, self.tf32 = allocations, False
        self.begin_call()

    def begin_call(self) -> None:
        self.work: list[Workload] = []
        """The cost of each fill and operator of the latest call."""
        self.read: set[int] = set()
        self.guessed = False
        """Whether the call needed values that a timed shape does not have."""

    def set_precision(self, *, tf32: bool) -> None:
        self.tf32 = torch.backends.cudnn.allow_tf32 = tf32
        if self.allocations.device != "cpu":  # On a CPU this setting would switch to bfloat16 units.
            torch.set_float32_matmul_precision("high" if tf32 else "highest")

    def note_fill(self, size_bytes: int) -> None:
        self.work.append(Workload(0, 0, 0, size_bytes, written_bytes=size_bytes))

    def run(self, func: Any, args: tuple, kwargs: dict[str, Any], *, timing: bool, on_device: bool) -> Any:
        """Runs an operator, and returns its results as tracked tensors. `on_device` says where they would be."""
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        known = {each.untyped_storage()._cdata for each in tensors}

        def is_new(made: torch.Tensor) -> bool:
            return made.untyped_storage()._cdata not in known

        if timing:
            result = on_behalf(func, *args, **kwargs)
            for made in tree_leaves(result):
                if isinstance(made, torch.Tensor) and is_new(made):
                    self.allocations.note(made, "allocated")
            return result
        written, replaced = _written(func, args, kwargs)
        read = [each for each in tensors if not any(each is other for other in replaced)]
        entries = [self._entry(each) for each in tensors if each.numel()]
        for entry in entries:
            self.allocations.audit(entry)
        if on_device and any(
            each.numel() > MAX_CONSTANT_ELEMENTS and not self._entry(each).on_device for each in written
        ):
            raise Violation("it copies a large tensor to the host. Compute on the GPU.")
        is_own = any(self._entry(each).is_own for each in read if each.numel())
        self.read |= {each.untyped_storage().data_ptr() for each in read}
        result, has_data = self._compute(func, args, kwargs, entries)
        for tensor in filter(torch.Tensor.numel, written):
            entry = self._entry(tensor)
            entry.role, entry.has_data = "input" if entry.role == "input" else "allocated", has_data
            entry.is_own = is_own or (entry.is_own and tensor.nbytes < entry.body.numel())
            self.allocations.accept_a_write(entry)

        def tracked(made: torch.Tensor) -> torch.Tensor:
            if is_new(made):
                made = self.allocations.allocate(made, "allocated", copy=has_data, on_device=on_device)
                self._entry(made).is_own = is_own
            return made

        result = tree_map_only(torch.Tensor, tracked, result)
        self._note(func, args, kwargs, read, result)
        return result

    def stand_for_recurrence(self, args: tuple, shaped: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """Returns tracked tensors like the results of a recurrent layer, and notes its cost."""
        read = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        results = tuple(self.allocations.allocate(each, "allocated", copy=False) for each in shaped)
        for result in results:
            self._entry(result).is_own = any(self._entry(each).is_own for each in read)
        flops = 2 * args[0].shape[:2].numel() * sum(each.numel() for each in args[2])
        moved = sum(each.nbytes for each in (*read, *results))
        bits = operator_work.matrix_bits(args[0].itemsize, tf32=self.tf32)
        self.work.append(Workload(0, 0, 0, moved, library=LibraryCall("product", flops, bits)))
        return results

    def _entry(self, tensor: torch.Tensor) -> Allocation:
        if (entry := self.allocations.find(tensor)) is None:
            raise Violation("it gives PyTorch memory that PyTorch did not allocate for it, such as a NumPy array")
        return entry

    def _compute(self, func: Any, args: tuple, kwargs: dict[str, Any], entries: list[Allocation]) -> tuple[Any, bool]:
        """Returns the result, and whether it holds values. At timed shapes only small ones do, such as lengths."""
        if self.allocations.holds_data:
            try:
                return on_behalf(func, *args, **kwargs), True
            except RuntimeError as error:
                if self.allocations.device == "cpu" and re.search("not implemented for|'CPU' backend", str(error)):
                    raise NeedsGpu(f"PyTorch has no {func} for these tensors on a CPU") from None
                raise
        has_data = all(entry.has_data for entry in entries)
        if func is torch.ops.aten._local_scalar_dense.default and not has_data:
            self.guessed = True
            return torch.ones((), dtype=args[0].dtype).item(), False
        originals: dict[int, torch.Tensor] = {}

        def shaped(tensor: torch.Tensor) -> torch.Tensor:
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            originals[id(meta)] = tensor
            return meta

        try:
            given, options = tree_map_only(torch.Tensor, shaped, (args, kwargs))
            result = func(*given, **options | ({"device": torch.device("meta")} if "device" in options else {}))
        except Exception:  # Its result's size depends on values. Memory that holds none reads as zeros.
            self.guessed |= not has_data
            return on_behalf(func, *args, **kwargs), has_data
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if has_data and max(sizes, default=0) <= MAX_REAL_INTEGERS and not matrix_flops(func, given, options, result):
            return on_behalf(func, *args, **kwargs), True
        return tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), result), False

    def _note(self, func: Any, args: tuple, kwargs: dict[str, Any], read: list[torch.Tensor], result: Any) -> None:
        work = operator_work.of(func, args, kwargs, read, result, tf32=operator_work.has_tf32_on(func) or self.tf32)
        if work.library and work.library.bits == 32 and not self.tf32:
            raise Violation("it turns TF32 on, which the problem does not allow. Only `tf32=True` there does.")
        self.work.append(work)


def _written(func: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns the tensors that an operator writes in place, and those of them whose old values it does not read."""
    written, replaced = [], []
    for position, argument in enumerate(func._schema.arguments):
        # The schemas of the batch norms do not say that they write their running statistics.
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            tensors = [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]
            written += tensors
            replaced += tensors if argument.is_out or func.overloadpacket.__name__ == "copy_" else []
    return written, replaced
