"""Implements sets of time intervals."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spans:
    """A set of time intervals, which are sorted and disjoint."""

    start: np.ndarray
    end: np.ndarray

    @classmethod
    def union(cls, start: np.ndarray, end: np.ndarray) -> "Spans":
        if not len(start):
            return cls(start, end)
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        apart = start[1:] > reach[:-1]
        return cls(start[np.r_[True, apart]], reach[np.r_[apart, True]])

    def __getitem__(self, rows: np.ndarray) -> "Spans":
        return Spans(self.start[rows], self.end[rows])

    @property
    def duration(self) -> np.ndarray:
        return self.end - self.start

    @property
    def total(self) -> int:
        return int(self.duration.sum())

    def gaps(self, first: int, last: int) -> "Spans":
        """Returns the intervals between `first` and `last` that this set does not cover."""
        start, end = np.r_[first, self.end].clip(first, last), np.r_[self.start, last].clip(first, last)
        return Spans(start, end)[end > start]

    def within(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Returns how much time of this set lies in each of the given intervals."""
        return self._before(end) - self._before(start)

    def overlap(self, other: "Spans") -> int:
        return int(self.within(other.start, other.end).sum())

    def _before(self, time: np.ndarray) -> np.ndarray:
        if not len(self.start):
            return np.zeros_like(time)
        begun = np.searchsorted(self.start, time, side="right")
        unspent = np.where(begun > 0, (self.end[begun - 1] - time).clip(0), 0)
        return np.r_[0, np.cumsum(self.duration)][begun] - unspent
