"""The backward pass of a fused function: autograd's own formulas, recorded on stand-ins and fused in turn.

It computes again from the inputs what it needs of the forward pass, so only inputs are saved.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import KernelFault, SetupError, Unsupported
from tma_transpose.ir.problem import span
from tma_transpose.pytorch.fusing.execution import Execution, Prepare
from tma_transpose.pytorch.fusing.nodes import Memory
from tma_transpose.pytorch.fusing.recording import Description, Recorder, describe, input_at
from tma_transpose.pytorch.fusing.stand_ins import StandIn
from tma_transpose.pytorch.fusing.steps import default_dtype_as, outside_inference_mode
from tma_transpose.runtime.signature import PLAIN_TYPES
from tma_transpose.runtime.torch_private import base_of, has_memory, without_compiled_autograd

REMEMBERED_LAYOUTS = 16  # of the incoming gradients


def differentiable_bases(results: Sequence[StandIn]) -> dict[Memory, StandIn]:
    """The whole tensors behind those results that are computed and need a gradient."""
    bases: dict[Memory, StandIn] = {}
    for result in (result for result in results if result.requires_grad and not result.home.is_input):
        base = base_of(result)
        if not isinstance(base, StandIn) or base.views:
            raise Unsupported("it gives a gradient to a tensor that it has detached")
        bases[result.home.in_memory()] = base
    return bases


class Differentiable:
    """Runs `forward` as one node of autograd's graph. `eagerly` gives eager's result for each of `bases`."""

    def __init__(
        self,
        forward: Execution,
        bases: Mapping[Memory, StandIn],
        inputs: Mapping[int, StandIn],
        eagerly: Callable[[Sequence[Tensor]], Mapping[Memory, Tensor]],
        takes_device: Callable[[torch.device], bool],
        prepare: Prepare,
    ) -> None:
        self.forward, self.outputs = forward, [bases.get(memory) for memory in forward.memories]
        self._inputs, self._eagerly, self.default_dtype = inputs, eagerly, torch.get_default_dtype()
        self._leaves = {position: x for position, x in inputs.items() if x.requires_grad}
        self._count, self._prepare = max(inputs) + 1, prepare
        self._recorder = Recorder(takes_device, takes_anything=True)
        self._backward = lru_cache(REMEMBERED_LAYOUTS)(self._record)
        usual = (
            None if x is None else ((x.shape, x.stride(), x.dtype, x.device, 0), *[False] * 3) for x in self.outputs
        )
        try:
            backward, places = self._backward(tuple(usual))
        except (KernelFault, SetupError):
            raise
        except RuntimeError as error:
            raise Unsupported(f"autograd cannot derive its backward pass: {error}") from error
        self.saved = [place for place in backward.positions.values() if place < self._count]
        # An edge to one of these would lead the backward pass into its graph, and free that.
        self._detached = [position for position in self._leaves if places[position] is None]
        self._leaves = {position: x for position, x in self._leaves.items() if places[position] is not None}

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if any(inputs[position].is_inference() for position in self.saved):
            raise Unsupported(
                "its backward pass reads a tensor of inference mode, which autograd cannot save. Clone it"
            )
        if self._detached:
            inputs = [x.detach() if position in self._detached else x for position, x in enumerate(inputs)]
        made: Sequence[Tensor] = FusedFunction.apply(self, *inputs)
        return made

    def gradients(self, saved: Sequence[Tensor], incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        pairs = list(zip(self.outputs, incoming, strict=True))
        incoming = [None if x is None else given for x, given in pairs]
        try:
            backward, places = self._backward(_described(incoming))
        except Unsupported:  # the results' own layouts are known to work
            incoming = [None if x is None or given is None else _in_layout(x, given) for x, given in pairs]
            backward, places = self._backward(_described(incoming))
        known = dict(zip(self.saved, saved, strict=True))
        inputs = [*map(known.get, range(self._count)), *incoming]
        found = backward.run(inputs)
        return [None if place is None else found[place] for place in places]

    @torch.enable_grad()
    def eager_gradients(
        self, saved: Sequence[Tensor], incoming: Sequence[Tensor | None], create_graph: bool
    ) -> list[Tensor | None]:
        """They do not depend on an input that was not saved, so ones stand for it."""
        inputs = {position: x.view_as(x) for position, x in zip(self.saved, saved, strict=True)}
        for position in self._inputs.keys() - inputs.keys():
            like = self._inputs[position]
            ones = torch.ones(span(like.shape, like.stride()), dtype=like.dtype, device=like.device)
            inputs[position] = ones.as_strided(like.shape, like.stride()).requires_grad_(like.requires_grad)
        results = self._eagerly([inputs[position] for position in range(self._count)])
        pairs = [(m, x) for m, x in zip(self.forward.memories, incoming, strict=True) if m in results and x is not None]
        outputs, leaves = [base_of(results[memory]) for memory, _ in pairs], [inputs[n] for n in self._leaves]
        found = (
            torch.autograd.grad(outputs, leaves, [x for _, x in pairs], create_graph=create_graph, allow_unused=True)
            if pairs
            else ()
        )
        return list(map(dict(zip(self._leaves, found, strict=False)).get, range(self._count)))

    def _record(self, incoming: tuple[Description | None, ...]) -> tuple[Execution, list[int | None]]:
        """Also gives each input's place among the results."""
        outputs = [x for x, description in zip(self.outputs, incoming, strict=True) if description and x is not None]
        leaves = list(self._leaves.values())
        with _plain_autograd(leaves[0].device):
            given = [input_at(place, one) for place, one in enumerate(incoming, self._count) if one]
            with self._recorder.recording():
                found = (
                    torch.autograd.grad(outputs, leaves, given, retain_graph=True, allow_unused=True) if given else ()
                )
                results: dict[StandIn, int] = {}
                places = {
                    position: _add_gradient(results, x, gradient)
                    for (position, x), gradient in zip(self._leaves.items(), found, strict=False)
                    if gradient is not None
                }
        return Execution(list(results), self._prepare), list(map(places.get, range(self._count)))


@contextlib.contextmanager
def _plain_autograd(device: torch.device) -> Iterator[None]:
    """The recording serves later calls too, so nothing of this caller's state may reach it."""
    with (
        outside_inference_mode(),
        without_compiled_autograd(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast(device.type, enabled=False),
        torch.autograd.set_detect_anomaly(False),
        torch.no_grad(),
    ):
        yield


def _described(tensors: Sequence[Tensor | None]) -> tuple[Description | None, ...]:
    return tuple(None if x is None else describe(x) for x in tensors)


def _in_layout(like: Tensor, x: Tensor) -> Tensor:
    return x.new_empty_strided(like.shape, like.stride()).copy_(x)


def _add_gradient(results: dict[StandIn, int], x: Tensor, gradient: Any) -> int:
    """Gives its place. It gets x's layout, or autograd would transpose it once more, on its way into `.grad`.

    Autograd takes a tensor that nobody else holds for `.grad`, and adds to it in place. So two gradients, or one and an
    incoming one, are the same tensor or share no memory.
    """
    new = torch.empty_like(x)
    is_whole = gradient.numel() == gradient.home.layout.numel() or gradient.home.value is None
    is_alike = all(size == 1 or a == b for size, a, b in zip(x.shape, gradient.stride(), new.stride(), strict=True))
    shares_memory = (gradient.home.is_input and gradient.views) or any(
        other.home is gradient.home and other is not gradient for other in results
    )
    if shares_memory or gradient.is_conj() or not (is_alike and is_whole):
        gradient = new.copy_(gradient)
    return results.setdefault(gradient, len(results))


class FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Differentiable, *inputs: Tensor) -> tuple[Tensor, ...]:
        made = function.forward(inputs)
        ctx.function, ctx.are_leaves = function, [x.is_leaf for x in inputs]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(inputs[position] for position in function.saved))
        ctx.mark_non_differentiable(*(x for x, base in zip(made, function.outputs, strict=True) if base is None))
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        is_traced = torch.compiler.is_compiling()  # by compiled autograd, which cannot follow a launch
        return (torch.compiler.disable(_backward) if is_traced else _backward)(ctx, incoming)


def _backward(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    given = [x for x in incoming if x is not None]
    with default_dtype_as(ctx.function.default_dtype):  # the forward pass's constants are made again
        if torch.is_grad_enabled() or not all(type(x) in PLAIN_TYPES and has_memory(x) for x in given):
            return None, *ctx.function.eager_gradients(ctx.saved_tensors, incoming, torch.is_grad_enabled())
        found = zip(ctx.function.gradients(ctx.saved_tensors, incoming), ctx.are_leaves, strict=True)
    # An incoming view that is passed on to a leaf would become its `.grad`, on memory that others still use.
    views = {id(x) for x in given if base_of(x) is not x}
    return None, *(x.clone() if is_leaf and id(x) in views else x for x, is_leaf in found)
