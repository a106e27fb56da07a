"""Inputs that a run writes with a gradient. As in eager, each then has the history of its new value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.gradients.parts import AutogradGraph
from tma_transpose.pytorch.fusing.gradients.saving import Saving
from tma_transpose.pytorch.fusing.recording.nodes import Memory
from tma_transpose.pytorch.fusing.recording.scheduling import Scheduler
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn
from tma_transpose.runtime.torch_private import base_of, is_rewritable_view


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: StandIn) -> StandIn:
        ctx.set_materialize_grads(False)
        return StandIn.of(leaf.home, leaf.layout_)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def writable(x: StandIn) -> StandIn:
    """Autograd takes no write into a leaf. The node in between also stands for the old value, in later parts."""
    with torch.enable_grad():
        found: StandIn = _Computed.apply(x) if x.requires_grad else x
    return found


def is_rewritten(x: Any) -> bool:
    """Also by a write of no elements."""
    is_input = type(x) is StandIn and x.home.is_input and not x.views
    return is_input and x.grad_fn is not None and x.grad_fn.name() != f"{_Computed.__name__}Backward"


def _require_rewritable(x: Tensor, may_be_a_view: bool) -> None:
    """Autograd would object only after the kernel has overwritten it."""
    base = base_of(x)
    if (base.is_leaf and base.requires_grad) or (base is not x and not is_rewritable_view(x)):
        raise Unsupported("it writes into a leaf that requires a gradient, or into a view that autograd protects")
    if base is not x and not may_be_a_view:
        raise Unsupported("it writes into a view that it was given, and its gradient needs a value of that write")


def check_rewrites(scheduler: Scheduler, graph: AutogradGraph, savings: Sequence[Saving]) -> None:
    """A node that writes a view can have no other output, and a second derivative would pass the view by."""
    saved: set[Memory] = set()
    for part, saving in zip(graph.parts, savings, strict=True):
        own = {source.memory for source, _ in saving.kept}
        if (x := part.rewritten) is not None:
            if x.home.memory in saved:  # whose version its node would raise
                raise Unsupported("it saves an input for one gradient, and writes it for another")
            scheduler.apply(_require_rewritable, x.source(), not (saving.handles or x.home.memory in own))
        saved |= own
