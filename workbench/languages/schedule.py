"""The things that a GPU leaves undefined, and that the judge therefore varies from case to case."""

from typing import Literal

from workbench.records import Record

# Repeated, these bytes are NaN and a huge finite number in every float format. A maximum ignores the first
# and a product with zero hides the second, so both are needed.
POISON_BYTES = (0xFF, 0x7B)


class Schedule(Record):
    order: Literal["forward", "reverse", "serial"] = "forward"
    """The order in which a launch's programs run. Except in `serial`, neighbouring programs run in lockstep."""
    undefined_byte: int = POISON_BYTES[0]
    """The byte that fills undefined values, such as the masked lanes of a load that has no `other`."""
    empty_byte: int = POISON_BYTES[0]
    """The byte that fills a tensor from torch.empty."""
    rehearse: bool = True
    """Whether @triton.autotune tries the kernel on the caller's buffers first, as it does on a GPU."""
