"""`apply`, and the handle that it returns."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import logits
from .kernels import Kernel
from .patching import Patches, digest, fingerprint, forward_of, rewritten, role_of
from .sites import Site, Use

SWITCH = "WORKBENCH_KERNELS"
"""With this variable set to 0, `apply` leaves the model as it is."""


class Handle:
    def __init__(self, kernels: dict[str, Kernel]) -> None:
        self.kernels, self.patches = kernels, Patches()

    def stats(self) -> dict[str, dict[str, Any]]:
        """Returns each region's calls. A fall-back that torch.compile has traced is not counted."""
        return {
            name: {"kernel": each.calls, "fallback": each.reasons.total(), "reasons": dict(each.reasons)}
            for name, each in self.kernels.items()
        }

    def remove(self) -> None:
        """Puts the model back as it was."""
        self.patches.remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def apply(
    model: torch.nn.Module, spec: dict[str, Any], kernels: dict[str, Kernel], read: Callable[[str], tuple[str, str]]
) -> Handle:
    """Patches the model for these kernels. `read` gives the source and the path of a rewritten forward."""
    handle, made, refusals = Handle(kernels), dict[tuple, Any](), dict[str, str]()
    if os.environ.get(SWITCH) == "0":
        return handle
    for path, module in model.named_modules():
        title = type(module).__qualname__
        try:
            for head in spec["heads"]:
                is_alike = type(module) is torch.nn.Linear and module.bias is None
                if is_alike and f".{path}".endswith(f".{head['module']}") and head["region"] in kernels:
                    handle.patches.put(module, logits.deferring(kernels[head["region"]]))
            hosts = [each for each in spec["hosts"] if each["class"] == title]
            host = next((each for each in hosts if each["digest"] == digest(forward_of(module), is_host=True)), None)
            if hosts and not host:
                raise LookupError("its code is not the code that was tuned")
            if host:
                marks = [fingerprint(module, site["attributes"]) for site in host["sites"]]
                if (key := (type(module), role := role_of(path), *marks)) not in made:
                    sites = [
                        _site(site, {mark, f"{role}:{mark}"}, kernels)
                        for site, mark in zip(host["sites"], marks, strict=True)
                    ]
                    made[key] = any(each.uses for each in sites) and rewritten(module, *read(host["file"]), sites)
                if made[key]:
                    handle.patches.put(module, made[key])
        except LookupError as error:
            refusals[title] = str(error)
    for title, reason in refusals.items():
        warnings.warn(f"{title} is left as it is: {reason}.", stacklevel=3)
    if kernels and not (made or refusals or handle.patches):
        warnings.warn("Nothing is patched: this is not the kind of model that was tuned.", stacklevel=3)
    return handle


def _site(spec: dict[str, Any], marks: set[str], kernels: dict[str, Kernel]) -> Site:
    fitting = (each for each in spec["uses"] if marks & set(each["fingerprints"]) and each["region"] in kernels)
    return Site([Use(each, kernels[each["region"]]) for each in fitting])
