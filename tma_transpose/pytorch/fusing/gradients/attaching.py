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
    rewrites: bool  # an input of the run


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

    nodes = []
    for part, saving in zip(graph.parts, savings, strict=True):
        slots |= {edge: placeholder(graph.likes[edge]) for edge in part.outputs if edge not in slots}
        handles = tuple(placeholder(graph.saved[place]) for place in saving.handles)
        inputs, outputs = (tuple(slots[edge] for edge in edges) for edges in (part.inputs, part.outputs))
        order = tuple(map(packed.index, saving.places)) if has_hooks else ()
        saved, rewrites = tuple(kept(source) for source, _ in saving.kept), part.rewritten is not None
        nodes.append(NodeSlots(inputs + outputs * rewrites, outputs + handles, saved, handles, order, rewrites))
    return Attach(tuple(nodes), tuple(numbers), tuple(kept(graph.saved[place].source()) for place in packed))


def attaching(attach: Attach, backward_of: Callable[[int], Backward]) -> Action:
    nodes = [(backward_of(place), node) for place, node in enumerate(attach.nodes)]

    def step(slots: list[Any]) -> None:
        def taken(wanted: Sequence[Slot]) -> list[Any]:
            return [slots[slot.index] for slot in wanted]

        hooked = _to_pack(taken(attach.packed)) if attach.packed else ()
        with torch.enable_grad():
            for backward, (inputs, outputs, kept, handles, packed, rewrites) in nodes:
                apply = _rewrite if rewrites else _apply
                arguments = backward, taken(outputs), taken(kept + handles), taken(attach.numbers), *taken(inputs)
                if not hooked:
                    apply(*arguments)
                    continue
                ready = [*(hooked[place][0] for place in packed), *(x.detach().detach for x in taken(handles))]
                with torch.autograd.graph.saved_tensors_hooks(partial(next, iter(ready)), lambda unpack: unpack()):
                    apply(*arguments)
        for one, x in hooked:  # only now, since the node of a write raises its tensor's version
            one.pack(x)

    return step


class _Packed:
    """Called, it gives a saved tensor.

    It holds only what the hook returned: a checkpoint's hook raises to end its pass, and the tensor would then leak.
    """

    _unpack: Callable[[], Tensor] | None = None

    def pack(self, x: Tensor) -> None:
        pack, unpack = saved_tensor_hooks()
        with torch.no_grad():
            self._unpack = partial(unpack, pack(x))

    def __call__(self) -> Tensor:
        if self._unpack is None:
            raise RuntimeError("a saved-tensor hook raised in the forward pass, so this tensor was never saved")
        return self._unpack()


def _to_pack(tensors: Sequence[Tensor]) -> list[tuple[_Packed, Tensor]]:
    """A hook must not come to hold a node that holds what the hook returned."""
    return [(_Packed(), x if x.requires_grad else x.detach()) for x in tensors]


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
    """Its first output is also its last input, which gets no gradient in that place."""

    @staticmethod
    def forward(ctx: Any, backward: Backward, outputs: list[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
        ctx.mark_dirty(outputs[0])
        return FusedFunction.forward(ctx, lambda *given: (*backward(*given), None), outputs, *arguments)


def _backward(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    found = zip(
        ctx.fused(ctx.saved_tensors if ctx.has_saved else (), ctx.numbers, incoming), ctx.are_leaves, strict=True
    )
    # An incoming view that is passed on to a leaf would become its `.grad`, on memory that others still use.
    views = {id(x) for x in incoming if x is not None and base_of(x) is not x}
    return None, None, None, None, *(x.clone() if is_leaf and id(x) in views else x for x, is_leaf in found)


# Without what torch.func needs, which never comes here.
_apply, _rewrite = (super(torch.autograd.Function, kind).apply for kind in (FusedFunction, FusedWrite))
