"""Decides how long to wait after a failure that may pass, such as a rate limit or an overload."""

import random
import time
from dataclasses import dataclass

FIRST_WAIT_S = 1.0
LONGEST_WAIT_S = 60.0
PATIENCE_S = 1800.0
"""The most seconds that are waited, in all, for one reply."""


def sleep(seconds: float) -> None:
    time.sleep(seconds)


@dataclass
class Retries:
    failures: int = 0
    waited_s: float = 0.0

    def next_wait_s(self, asked_s: float | None = None) -> float | None:
        """Counts a failure, and returns the seconds to wait, or None if it is time to give up."""
        self.failures += 1
        # The jitter keeps parallel runs that share an API key from retrying at the same moment.
        usual_s = min(FIRST_WAIT_S * 2 ** min(self.failures - 1, 20), LONGEST_WAIT_S) * random.uniform(0.75, 1.0)
        # A server that keeps asking for no wait at all is not believed for long.
        wait_s = usual_s if asked_s is None else asked_s if self.failures < 6 else max(asked_s, usual_s)
        self.waited_s += wait_s
        return wait_s if self.waited_s <= PATIENCE_S else None
