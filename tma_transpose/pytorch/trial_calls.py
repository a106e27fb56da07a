"""What `explain`, `tune` and `compile_ahead` share: they call a user's function for its kernels alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def check_inputs(inputs: Any) -> None:
    if isinstance(inputs, torch.Tensor):
        raise TypeError("inputs must be a list or a tuple of the arguments, not one tensor")
    if isinstance(inputs, dict):
        raise TypeError("inputs must be a list or a tuple of the arguments. For keywords, pass a lambda that sets them")


@contextlib.contextmanager
def keeping_statistics(fn: Any) -> Iterator[None]:
    """Restores the buffers of the layers that are training, if `fn` is a module or a method of one, fused or not."""
    fn = fn if isinstance(fn, torch.nn.Module) else getattr(fn, "fn", fn)
    owner = getattr(fn, "__self__", fn)
    layers = [one for one in owner.modules() if one.training] if isinstance(owner, torch.nn.Module) else []
    buffers = [(layer, *named) for layer in layers for named in layer.named_buffers(recurse=False)]
    kept = [(layer, name, x, x.detach().clone()) for layer, name, x in buffers if _is_writable(x)]
    try:
        yield
    finally:
        for layer, name, x, before in kept:
            # Through `data`, so that a backward pass that is still to come sees no write.
            x.data.copy_(before)
            setattr(layer, name, x)


def _is_writable(x: torch.Tensor) -> bool:
    """A lazy buffer has no values yet, and an expanded one refuses writes."""
    return type(x) is torch.Tensor and x.layout == torch.strided and 0 not in x.stride() and not x.is_inference()
