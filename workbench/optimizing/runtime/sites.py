"""A site is a place in a rewritten `forward` at which a kernel may stand in for some statements."""

from typing import Any

import torch

from .kernels import Kernel, Tensors

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Use:
    """One way in which a site was seen to be called, and how its values become a kernel's arguments."""

    def __init__(self, spec: dict[str, Any], kernel: Kernel) -> None:
        self.spec, self.kernel = spec, kernel
        self.dtypes = [getattr(torch, each["dtype"]) for each in kernel.spec["arguments"]]
        self.autocast = spec["autocast"] and getattr(torch, spec["autocast"])
        self.constants = [
            (place, getattr(torch, value["dtype"]) if isinstance(value, dict) else value)
            for place, value in spec["constants"]
        ]

    def arguments(self, values: tuple) -> tuple[Tensors, Any, str]:
        """Returns the kernel's tensors and the leading sizes that were flattened, or else why the values do not fit."""
        for place, constant in self.constants:
            value = list(values[place]) if isinstance(values[place], tuple) else values[place]
            if (value.dtype if torch.is_tensor(value) else value) != constant:
                return [], None, "a setting differs from the one that was tuned"
        for place, path in self.spec["modules"]:
            if (module := _at(values[place], path))._forward_hooks or module._forward_pre_hooks:
                return [], None, "a module in the region has hooks"
        sizes: dict[str, int] = {}
        tensors, leading = [], None
        for source, argument, dtype in zip(
            self.spec["sources"], self.kernel.spec["arguments"], self.dtypes, strict=True
        ):
            tensor = _at(values[source["value"]], source["path"])
            if type(tensor) not in _PLAIN or tensor.dim() != len(source["order"]):
                return [], None, "a tensor has another type or rank than was tuned"
            if tensor.dtype != dtype:
                return [], None, f"a tensor is {tensor.dtype}, and the kernel was tuned for {dtype}"
            if source["is_flattened"]:
                leading = tensor.shape[:-1] if leading is None else leading
                if tensor.shape[:-1] != leading:
                    return [], None, "a tensor has other sizes than were tuned"
                tensor = tensor.flatten(0, -2)
            elif source["order"] != sorted(source["order"]):
                tensor = tensor.permute(source["order"])
            for place, axis in enumerate(argument["sizes"]):
                size = sizes.setdefault(axis, tensor.shape[place]) if isinstance(axis, str) else axis
                if isinstance(axis, str) and source["broadcasts"] == place and tensor.shape[place] == 1:
                    tensor = tensor.expand([size if at == place else -1 for at in range(tensor.dim())])
                elif tensor.shape[place] != size:
                    return [], None, "a tensor has other sizes than were tuned"
            tensors.append(tensor)
        if self.autocast:  # The kernel rounds a result as the layers after it would.
            place = tensors[0].device.type
            if not (torch.is_autocast_enabled(place) and torch.get_autocast_dtype(place) == self.autocast):
                return [], None, "autocast is not as it was tuned"
        return tensors, leading, self.kernel.why_not(tensors)

    def values(self, results: Tensors, leading: Any) -> tuple:
        """Returns what the statements would have assigned."""
        shaped = [
            each.unflatten(0, leading) if order is None else each.permute(order)
            for each, order in zip(results, self.spec["orders"], strict=True)
        ]
        return tuple([shaped[place] for place in self.spec["returns"]])


class Site:
    def __init__(self, uses: list[Use]) -> None:
        self.uses = uses

    def __call__(self, *values: Any) -> tuple | None:
        """Returns the statements' results, or None if they must be run as they are."""
        reasons = []
        for use in self.uses:
            tensors, leading, reason = use.arguments(values)
            if not reason:
                results = use.kernel(tensors)
                return None if results is None else use.values(results, leading)
            reasons.append(reason)
        if reasons:
            self.uses[0].kernel.decline(reasons[0])
        return None


def _at(value: Any, path: list[str | int]) -> Any:
    for name in path:
        value = value[name] if isinstance(name, int) else getattr(value, name)
    return value
