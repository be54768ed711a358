"""Handles the order of equal keys in `topk` and in a `sort` that is not stable, which PyTorch leaves open."""

from dataclasses import dataclass
from typing import Any

import torch

from workbench.problems.modes import Mode

RANKINGS = frozenset({"topk", "sort"})


@dataclass(frozen=True)
class Ranking:
    """The keys of one `topk` or `sort`, and the indices that it gave."""

    keys: torch.Tensor
    indices: torch.Tensor
    dim: int

    def gives(self, output: torch.Tensor) -> bool:
        is_alike = not output.is_floating_point() and output.numel() == self.indices.numel()
        return is_alike and torch.equal(output.flatten().long(), self.indices.flatten())

    def accepts(self, got: torch.Tensor) -> torch.Tensor:
        """Returns, for each index, whether it names a key that is equal to the right one, and is named only once."""
        theirs = got.to(self.keys.device).long().reshape(self.indices.shape)
        inside = theirs.clamp(0, self.keys.shape[self.dim] - 1)
        is_equal = self.keys.gather(self.dim, inside) == self.keys.gather(self.dim, self.indices)
        uses = torch.zeros_like(self.keys, dtype=torch.long).scatter_add_(self.dim, inside, torch.ones_like(inside))
        return (is_equal & (inside == theirs) & (uses.gather(self.dim, inside) == 1)).reshape(got.shape)


class TieBreaker(Mode):
    """Notes each ranking that has equal keys, and puts the lowest or the highest index first among them."""

    def __init__(self, *, highest_first: bool) -> None:
        super().__init__()
        self.tied: list[Ranking] = []
        self._highest_first = highest_first

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in RANKINGS or func._schema.is_mutable or args[0].is_meta:
            return result
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        keys, dim = args[0], given.get("dim", -1)
        if given.get("stable") or not keys.dim():
            return result
        descending = given.get("largest", True) if "k" in given else given.get("descending", False)
        ordered, indices = (keys.flip(dim) if self._highest_first else keys).sort(
            stable=True, dim=dim, descending=descending
        )
        if not (ordered.narrow(dim, 1, keys.shape[dim] - 1) == ordered.narrow(dim, 0, keys.shape[dim] - 1)).any():
            return result
        indices = keys.shape[dim] - 1 - indices if self._highest_first else indices
        indices = indices.narrow(dim, 0, result[1].shape[dim]).contiguous()
        self.tied.append(Ranking(keys.clone(), indices, dim))
        return keys.gather(dim, indices), indices
