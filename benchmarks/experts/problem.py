"""The experts of a mixture-of-experts layer, after routing: the work that the recorded H100 sweep timed."""

import random

import torch

from workbench import Problem


def reference(x, up, down, gates, routes, order, owners):
    """`order` and `owners` say again what `routes` says, in the form that the kernel wants."""
    gate, value = torch.einsum("th,tsih->tsi", x, up[routes]).chunk(2, -1)
    return torch.einsum("tsi,tshi,ts->th", torch.nn.functional.silu(gate) * value, down[routes], gates)


def choose(tokens, experts, top_k):
    chance = random.Random(tokens)
    return [expert for _ in range(tokens) for expert in chance.sample(range(experts), top_k)]


def inputs(tokens, block_m, experts, top_k, hidden, inner, dtype, device):
    routes = choose(tokens, experts, top_k)
    order, owners = [], []
    for expert in range(experts):
        rows = [row for row, chosen in enumerate(routes) if chosen == expert]
        rows += [len(routes)] * (-len(rows) % block_m)
        order += rows
        owners += [expert] * (len(rows) // block_m)
    sizes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner), (tokens, top_k)
    routes, order, owners = (torch.tensor(each, dtype=torch.int32, device=device) for each in (routes, order, owners))
    floats = (torch.randn(size, dtype=dtype, device=device) / size[-1] ** 0.5 for size in sizes)
    return *floats, routes.view(tokens, top_k), order, owners


def least_bytes(tokens, block_m, experts, top_k, hidden, inner):
    """Only the weights of the experts that are chosen, and a few tokens choose few."""
    chosen = len(set(choose(tokens, experts, top_k)))
    return 4 * (chosen * 3 * inner * hidden + 2 * tokens * hidden)


# Small enough to be judged. The benchmark compiles the same kernel for the real layer.
problem = Problem(
    reference=reference,
    inputs=inputs,
    shapes=[{"tokens": 64, "block_m": 16, "experts": 4, "top_k": 2, "hidden": 96, "inner": 48}],
    fixed=["block_m", "experts", "top_k", "hidden", "inner"],
    tf32=True,
    bytes=least_bytes,
)
