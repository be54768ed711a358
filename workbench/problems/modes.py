"""The base of the workbench's dispatch modes, and a short cut through recurrent layers on meta tensors."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
"""The functions behind nn.LSTM, nn.GRU and nn.RNN. A GPU gives each to cuDNN whole."""


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports torch._dynamo, which takes a second.


class WholeRecurrence(TorchFunctionMode):
    """Gives a recurrent layer's results on meta tensors at once. PyTorch would go through each step of each layer."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not (is_recurrent(func, args) and args[0].is_meta):
            return func(*args, **(kwargs or {}))
        sequence, state, weights, *_, bidirectional, batch_first = args
        states = list(state) if isinstance(state, tuple | list) else [state]
        if sequence.shape[1 - batch_first] != states[0].shape[1] or sequence.shape[2] != weights[0].shape[1]:
            raise RuntimeError("the sizes of a recurrent layer's input, state and weights do not match")
        steps, batch = sequence.shape[batch_first], sequence.shape[1 - batch_first]
        # One product does as many FLOPs as the layers, for whoever counts them, and links the results to the weights.
        row = torch.cat([each.flatten() for each in weights])[None]
        link = (row.expand(steps * batch, -1) @ row.T).sum() + sum(each.sum() for each in (sequence, *states))
        output = link + sequence.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
        return output.transpose(0, 1) if batch_first else output, *(each + link for each in states)


def is_recurrent(func: Any, args: tuple) -> bool:
    """Whether this is a call of a recurrent layer on a padded batch. A packed one has its batch sizes second."""
    return getattr(func, "__name__", "") in RECURRENT and len(args) == 9 and isinstance(args[3], bool)
