"""Ties the results of a forward pass into autograd's graph, with one node for each part."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tma_transpose.pytorch.fusing.gradients.parts import AutogradGraph, Edge
from tma_transpose.pytorch.fusing.gradients.saving import Saving, is_number
from tma_transpose.pytorch.fusing.programs import Action
from tma_transpose.pytorch.fusing.recording.nodes import Origin
from tma_transpose.pytorch.fusing.recording.scheduling import Scheduler, Slot
from tma_transpose.runtime.torch_private import base_of, saved_tensor_hooks

# From the saved tensors, the numbers and the gradients of a node's outputs, to those of its inputs.
Backward = Callable[[Sequence[Tensor], Sequence[Any], Sequence[Tensor | None]], Sequence[Tensor | None]]


class NodeSlots(NamedTuple):
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]  # the handles come last
    kept: tuple[Slot, ...]
    handles: tuple[Slot, ...]
    packed: tuple[int, ...]  # under hooks: where each of `kept` is among all that they get
    rewrites: bool  # its first input, which is its first output too
    skips_first: bool  # that input, whose old value gets no gradient from this node


class Attach(NamedTuple):
    """A step of a schedule. Saved-tensor hooks get `packed`: the tensors that eager would give them, in its order."""

    nodes: tuple[NodeSlots, ...]
    numbers: tuple[Slot, ...]
    packed: tuple[Slot, ...]


def attach_step(
    scheduler: Scheduler, graph: AutogradGraph, savings: Sequence[Saving], numbers: Sequence[Slot], has_hooks: bool
) -> Attach:
    packed = [place for place, x in enumerate(graph.saved) if has_hooks and not is_number(x)]
    slots: dict[Edge, Slot] = {edge: scheduler.slot_of(x.source()) for edge, x in graph.tensors.items()}

    def placeholder(like: Tensor) -> Slot:
        """For a value that is never stored, and only passes its gradient on."""
        sizes = tuple(like.shape)
        return scheduler.apply(torch.empty_strided, sizes, (0,) * len(sizes), dtype=like.dtype, device=like.device)

    def kept(source: Origin) -> Slot:
        """A view would hold its base, which may be an output of the node that holds the view."""
        return scheduler.apply(Tensor.detach, source) if source.views else scheduler.slot_of(source)

    for view in graph.outdated_views:
        scheduler.result_of(view)
    nodes = []
    for part, saving in zip(graph.parts, savings, strict=True):
        slots |= {edge: placeholder(graph.likes[edge]) for edge in part.outputs if edge not in slots}
        handles = tuple(placeholder(graph.saved[place]) for place in saving.handles)
        inputs, outputs = (tuple(slots[edge] for edge in edges) for edges in (part.inputs, part.outputs))
        order = tuple(map(packed.index, saving.places)) if has_hooks else ()
        skips_first = (rewrites := part.rewritten is not None) and inputs[:1] != outputs
        saved = tuple(kept(source) for source, _ in saving.kept)
        inputs = outputs * skips_first + inputs
        nodes.append(NodeSlots(inputs, outputs + handles, saved, handles, order, rewrites, skips_first))
    return Attach(tuple(nodes), tuple(numbers), tuple(kept(graph.saved[place].source()) for place in packed))


def attaching(attach: Attach, backward_of: Callable[[int], Backward]) -> Action:
    backwards = (backward_of(place) for place in range(len(attach.nodes)))
    nodes = [
        (partial(_skipping_first, one) if node.skips_first else one, _rewrite if node.rewrites else _apply, *node[:5])
        for one, node in zip(backwards, attach.nodes, strict=True)
    ]

    def step(slots: list[Any]) -> None:
        def taken(wanted: Sequence[Slot]) -> list[Any]:
            return [slots[slot.index] for slot in wanted]

        unpackers = _packed(taken(attach.packed)) if attach.packed else None
        with torch.enable_grad():
            for backward, apply, inputs, outputs, kept, handles, packed in nodes:
                arguments = backward, taken(outputs), taken(kept + handles), taken(attach.numbers), *taken(inputs)
                if unpackers is None:
                    apply(*arguments)
                    continue
                ready = [*(unpackers[place] for place in packed), *(x.detach().detach for x in taken(handles))]
                with torch.autograd.graph.saved_tensors_hooks(partial(next, iter(ready)), lambda unpack: unpack()):
                    apply(*arguments)

    return step


def _skipping_first(backward: Backward, *arguments: Any) -> Sequence[Tensor | None]:
    return None, *backward(*arguments)


def _packed(tensors: Sequence[Tensor]) -> list[Callable[[], Tensor]]:
    pack, unpack = saved_tensor_hooks()
    with torch.no_grad():  # a hook must not come to hold a node that holds what the hook returned
        return [partial(unpack, pack(x if x.requires_grad else x.detach())) for x in tensors]


class FusedFunction(torch.autograd.Function):
    """Its outputs have been computed already."""

    @staticmethod
    def forward(
        ctx: Any, backward: Backward, outputs: list[Tensor], saved: list[Tensor], numbers: list[Any], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.fused, ctx.numbers, ctx.are_leaves = backward, numbers, [x.is_leaf for x in inputs]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.has_saved = bool(saved)  # with none, it may run again after its graph is freed, as eager's nodes may
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        is_traced = torch.compiler.is_compiling()  # by compiled autograd, which cannot follow a launch
        return (torch.compiler.disable(_backward) if is_traced else _backward)(ctx, incoming)


class FusedWrite(FusedFunction):
    """Its first input is its first output."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        x, *_ = outputs = FusedFunction.forward(ctx, *arguments)
        ctx.mark_dirty(x)
        if base_of(x) is not x:
            ctx.fused = partial(_with_zeros_first, ctx.fused)
        return outputs


def _with_zeros_first(backward: Backward, saved: Any, numbers: Any, incoming: Any) -> Sequence[Tensor | None]:
    """With no gradient for a view, autograd would drop that of the rest of its base."""
    first, *others = backward(saved, numbers, incoming)
    return incoming[0].new_zeros(()).expand_as(incoming[0]) if first is None else first, *others


def _backward(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    found = zip(
        ctx.fused(ctx.saved_tensors if ctx.has_saved else (), ctx.numbers, incoming), ctx.are_leaves, strict=True
    )
    # An incoming view that is passed on to a leaf would become its `.grad`, on memory that others still use.
    views = {id(x) for x in incoming if x is not None and base_of(x) is not x}
    return None, None, None, None, *(x.clone() if is_leaf and id(x) in views else x for x, is_leaf in found)


# Without what torch.func needs, which never comes here.
_apply, _rewrite = (super(torch.autograd.Function, kind).apply for kind in (FusedFunction, FusedWrite))
