"""Tensors between the judge and a child, through shared memory or the socket."""

import io
import json
import struct

import pytest
import torch

from workbench.harness import wire


def passed(parts, shared):
    stream = io.BytesIO(b"".join(parts))
    return wire.decode(stream.readinto, 2**20, shared)[1]


@pytest.mark.parametrize("has_room", [True, False])
def test_a_tensor_keeps_its_values_and_layout_and_only_its_place_is_sent(has_room):
    memory = wire.SharedMemory.create()
    memory.used_bytes = 0 if has_room else wire.SHARED_BYTES - 64
    values = [torch.randn(100, 70).T[3:, ::2], torch.arange(999, dtype=torch.int16).expand(3, -1), torch.empty(0), 2.5]
    parts = wire.encode({}, [wire.moved(each, "cpu", memory) for each in values])
    assert (sum(map(len, parts)) < 1000) == has_room
    *tensors, number = passed(parts, lambda path: wire.SharedMemory(path, writable=False))
    assert number == 2.5
    for got, sent in zip(tensors, values, strict=False):
        assert torch.equal(got, sent) and got.stride() == sent.stride()


@pytest.mark.parametrize("place", [["", -8], ["", wire.SHARED_BYTES - 2], ["", "0"], [""], 7])
def test_a_place_outside_the_shared_memory_is_a_malformed_message(place):
    entry = {"dtype": "uint8", "layout": [0, [4], [1]], "bytes": 4, "place": place}
    header, memory = json.dumps({"message": {}, "values": [entry]}).encode(), wire.SharedMemory.create()
    with pytest.raises(ValueError):
        passed([struct.pack("<Q", len(header)), header], lambda path: memory)
