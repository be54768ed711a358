"""CudaKernel on a real device."""

import torch
from sources import scale
from support import needs_hardware


def test_a_launch_follows_the_work_on_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x, y = torch.zeros(2, 1000, device="cuda")
        torch.cuda._sleep(10**8)
        x.fill_(3)
        scale(x, y)
        assert y.tolist() == [6] * 1000


@needs_hardware("CUDA graphs")
def test_a_launch_can_be_captured_in_a_graph():
    x, y = torch.ones(2, 1000, device="cuda")
    scale(x, y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        scale(x, y)
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [10] * 1000
