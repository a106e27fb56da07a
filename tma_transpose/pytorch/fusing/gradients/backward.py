"""The backward passes of a fused run: autograd's own formulas, recorded on stand-ins and fused in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import KernelFault, Unsupported
from tma_transpose.pytorch.fusing.gradients.eager import Revealed, eager_gradients
from tma_transpose.pytorch.fusing.gradients.parts import AutogradGraph, Edge, Subgraph
from tma_transpose.pytorch.fusing.gradients.saving import Saving
from tma_transpose.pytorch.fusing.programs import RECORDING, Key, Prepare, Program, Programs, linked
from tma_transpose.pytorch.fusing.recording.makers import NOT_PLAIN, NUMBER, describe, input_at
from tma_transpose.pytorch.fusing.recording.scheduling import Schedule, Scheduler
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn
from tma_transpose.pytorch.portable import report
from tma_transpose.runtime.signature import NO_MEMORY, require_memory
from tma_transpose.runtime.torch_private import is_observed, is_zero

THEN = "then"  # in a key, between that of the forward pass and the backward pass's own inputs


@dataclass(frozen=True)
class Derivation:
    graph: AutogradGraph
    savings: list[Saving]
    numbers: list[int]  # the places among the inputs of those that are numbers

    def of_part(self, place: int) -> tuple[Subgraph, Saving, list[Edge]]:
        """With the edge of each output of its node."""
        part, saving = self.graph.parts[place], self.savings[place]
        return part, saving, [*part.outputs, *(self.graph.edges[n] for n in saving.handles)]  # type: ignore[list-item]


class Backwards:
    """`derive` records the forward pass of a key. `prepare_any` takes every launch, however slow."""

    def __init__(self, derive: Callable[[Key], Derivation], prepare: Prepare, prepare_any: Prepare) -> None:
        self._derive = derive
        self._gradients = Programs(
            partial(self._record, _schedule_gradients, prepare),
            lambda schedule, _: linked(schedule, prepare),
            _left_to_pytorch,
            (Unsupported, KernelFault),
        )
        self._values = Programs(
            partial(self._record, _schedule_values, prepare_any),
            lambda schedule, _: linked(schedule, prepare_any),
            _raising,
            (Unsupported,),
        )

    def __call__(
        self,
        key: Key,
        place: int,
        handles: int,
        saved: Sequence[Tensor],
        numbers: Sequence[Any],
        incoming: Sequence[Any],
    ) -> Sequence[Tensor | None]:
        kept = saved[: len(saved) - handles]
        described = list(map(describe, kept))
        for x, description in zip(kept, described, strict=True):
            if isinstance(description, tuple) and not is_zero(x):
                require_memory(description[0])
        given = [None if x is None else describe(x) for x in incoming]
        start = *key, THEN, str(place), *described
        if not (torch.is_grad_enabled() or is_observed()):
            found = self._gradients[(*start, *given)](*kept, *numbers, *incoming)
            if found is not None:
                return found  # type: ignore[no-any-return]
        with RECORDING:
            derivation = self._derive(key)
            part, saving, edges = derivation.of_part(place)
            values = {n: kept[at] for n, at in saving.places.items()}
            if saving.computed:
                values |= zip(saving.computed, self._values[start](*kept, *numbers), strict=True)
            for n, handle in zip(saving.handles, saved[len(kept) :], strict=True):
                values[n] = Revealed.apply(handle, values[n])
            by_place = dict(zip(derivation.numbers, numbers, strict=True))
            for n in set(part.saved) - values.keys():
                number = by_place[derivation.graph.saved[n].source().memory.position]  # type: ignore[index]
                values[n] = torch.scalar_tensor(number, dtype=torch.float64, device="cpu")
            return eager_gradients(derivation.graph, part, _by_edge(edges, incoming), values)

    def _record(self, schedule: Callable[..., Any], prepare: Prepare, key: Key) -> Schedule:
        middle = next(at for at, item in enumerate(key) if item is THEN)
        derivation, place, described = self._derive(key[:middle]), int(key[middle + 1]), key[middle + 2 :]
        if any(one is NOT_PLAIN or (one and one[0][4] >= NO_MEMORY and 0 not in one[0][0]) for one in described):
            raise Unsupported("a tensor of its backward pass is not a plain dense tensor")
        count = len(derivation.savings[place].kept)
        described = *described[:count], *[NUMBER] * len(derivation.numbers), *described[count:]
        inputs = [one and input_at(at, _without_gradient(one)) for at, one in enumerate(described)]
        numbers = dict(zip(derivation.numbers, inputs[count:], strict=False))
        saved = derivation.savings[place].restored(inputs[:count], numbers)  # type: ignore[arg-type]
        results = schedule(derivation, place, saved, inputs[count + len(numbers) :])
        scheduler = Scheduler(len(inputs), prepare)
        scheduler.make(x.home.in_memory() for x in results if x is not None)
        return scheduler.finish([None if x is None else scheduler.result_of(x) for x in results])


def _without_gradient(description: Any) -> Any:
    return description if description is NUMBER else (description[0], False, *description[2:])


def _left_to_pytorch(refusal: Exception) -> Program:
    report(refusal)
    return lambda *_: None


def _raising(refusal: Exception) -> Program:
    raise RuntimeError(f"the backward pass of a fused function cannot run: {refusal}")


def _by_edge(edges: Sequence[Edge], incoming: Sequence[Any]) -> dict[Edge, Any]:
    """Eager may save one tensor twice, which then has two handles."""
    given: dict[Edge, Any] = {}
    for edge, x in zip(edges, incoming, strict=True):
        if x is not None:
            given[edge] = given[edge] + x if edge in given else x
    return given


def _schedule_values(derivation: Derivation, place: int, saved: dict[int, StandIn], _: Any) -> list[StandIn]:
    return [saved[n] for n in derivation.savings[place].computed]


def _schedule_gradients(
    derivation: Derivation, place: int, saved: dict[int, StandIn], incoming: Sequence[StandIn | None]
) -> list[StandIn | None]:
    graph, (part, _, edges), results = derivation.graph, derivation.of_part(place), list[Any]()
    with graph.recorder.recording(), torch.no_grad():
        found = graph.gradients(part, _by_edge(edges, incoming), saved.__getitem__)
        for edge, gradient in zip(part.inputs, found, strict=True):
            x = graph.tensors.get(edge)
            is_inputs = gradient is not None and x is not None and x.home.is_input
            results.append(_laid_out_as(x, gradient, results) if is_inputs else gradient)
    return results


def _laid_out_as(x: Any, gradient: Any, others: Sequence[StandIn | None]) -> Any:
    """Or autograd would transpose it once more, on its way into `.grad`.

    Autograd takes a tensor that nobody else holds for `.grad`, and adds to it in place. So two gradients, or one and an
    incoming one, are the same tensor or share no memory.
    """
    new = torch.empty_like(x)
    is_whole = gradient.numel() == gradient.home.layout.numel() or gradient.home.value is None
    is_alike = all(size == 1 or a == b for size, a, b in zip(x.shape, gradient.stride(), new.stride(), strict=True))
    shares_memory = (gradient.home.is_input and gradient.views) or any(
        other is not None and other.home is gradient.home and other is not gradient for other in others
    )
    is_kept = is_alike and is_whole and not (shares_memory or gradient.is_conj())
    return gradient if is_kept else new.copy_(gradient)
