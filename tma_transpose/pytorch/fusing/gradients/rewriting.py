"""Inputs that a run writes with a gradient. As in eager, each then has the history of its new value."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import CannotWrite, Unsupported
from tma_transpose.pytorch.fusing.gradients.parts import AutogradGraph
from tma_transpose.pytorch.fusing.gradients.saving import Saving
from tma_transpose.pytorch.fusing.recording.nodes import Memory
from tma_transpose.pytorch.fusing.recording.scheduling import Scheduler
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn, Storage
from tma_transpose.runtime.torch_private import base_of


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


def check_writes(
    scheduler: Scheduler, inputs: Sequence[StandIn], graph: AutogradGraph, savings: Sequence[Saving]
) -> None:
    """Adds a step for each written input, which goes before the kernels: autograd would object only after them."""
    saved, rewritten = set[Memory](), set[Storage]()
    for part, saving in zip(graph.parts, savings, strict=True):
        if (x := part.rewritten) is not None:
            if x.home.memory in saved:  # whose version its node would raise
                raise Unsupported("it saves an input for one gradient, and writes it for another")
            rewritten.add(x.home)
        saved.update(source.memory for source, _ in saving.kept)
    for x in inputs if graph.parts else ():
        if (is_new := x.home in rewritten) or x.home.is_dirty:
            others = [one.source() for one in inputs if one is not x and (is_new or one.requires_grad)]
            scheduler.apply(_require_alone, x.source(), is_new, others)


def _require_alone(x: Tensor, gets_history: bool, others: Sequence[Tensor]) -> None:
    """After a write, autograd gives each view of that memory a new node, which the steps before it must not use."""
    if gets_history and x.is_leaf and x.requires_grad:
        raise CannotWrite("it writes into a leaf that requires a gradient")
    if (gets_history or x.requires_grad) and base_of(x) is not x:
        raise CannotWrite("it writes into an input that is a view and has a gradient")
    if any(one.untyped_storage() is x.untyped_storage() for one in others):
        raise CannotWrite("it writes a tensor that shares memory with another of its inputs")
