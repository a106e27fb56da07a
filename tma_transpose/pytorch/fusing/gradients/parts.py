"""Cuts the autograd graph of a recording into parts, each of which becomes one real node.

A part ends at every result, and wherever the gradients of two results meet. So hooks, `retain_grad` and separate
backward passes find what they find in eager.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from tma_transpose.errors import Unsupported
from tma_transpose.pytorch.fusing.recording.interpreting import PYTORCHS_ERRORS, Interpreter, State
from tma_transpose.pytorch.fusing.recording.makers import input_at
from tma_transpose.pytorch.fusing.recording.recorder import Recorder
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn
from tma_transpose.runtime.dispatcher_private import without_compiled_autograd
from tma_transpose.runtime.torch_private import base_of

Edge = tuple[Any, int]  # a node of autograd's, and the place of one of its outputs


@dataclass(eq=False)
class Subgraph:
    outputs: list[Edge] = field(default_factory=list)  # results, and what later parts start from
    inputs: list[Edge] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)  # among all that eager saves
    rewritten: StandIn | None = None  # the input of the run that is its one output


class AutogradGraph:
    """`tensors` has the edges that are whole inputs or results, and `likes` a tensor of each other output's kind.

    `read_views` are the results that are views, and through which another result's gradient would flow unseen.
    """

    def __init__(self, interpreter: Interpreter, results: Sequence[StandIn], rewritten: Sequence[StandIn]) -> None:
        self.saved, self._interpreter = interpreter.saved, interpreter
        self.recorder = Recorder(interpreter.recorder.takes_device, takes_anything=True)
        self.results = {x.home.in_memory() for x in results}
        self.likes: dict[Edge, Tensor] = {}
        with self.recorder.recording():  # autograd may take a view again, to find its node
            bases = [*rewritten, *_bases(results)]  # so that their parts come early
            views = [(x, _node_of(x)) for x in results if x.views]
            self.edges = [(x.grad_fn, x.output_nr) if x.grad_fn else None for x in self.saved]
        self.tensors = {(x.grad_fn, x.output_nr): x for x in bases}
        owners = self._cut()
        self.parts = list(dict.fromkeys(owners.values()))[::-1]  # each after those that it starts from
        for x in rewritten:
            owners[x.grad_fn].rewritten = x
        self.read_views = [x for x, node in views if node in owners and (node, x.output_nr) not in self.tensors]
        if bases:
            self._try_out(bases, owners)

    def gradients(
        self, part: Subgraph, given: Mapping[Edge, Tensor], unpack: Callable[[int], Tensor], create_graph: bool = False
    ) -> Sequence[Tensor | None]:
        """Of the part's inputs. The caller has chosen a mode, which sees each step."""
        if not given:
            return [None] * len(part.inputs)
        outputs, inputs = ([GradientEdge(*edge) for edge in edges] for edges in (given, part.inputs))
        ends = {node: _stopped for node, _ in part.inputs if not hasattr(node, "variable")}
        with self._backward(ends, lambda place: unpack(place) if place in part.saved else self.saved[place]):
            return torch.autograd.grad(outputs, inputs, list(given.values()), True, create_graph, allow_unused=True)

    def _cut(self) -> dict[Any, Subgraph]:
        """Each node's part, from the results to the inputs."""
        owners: dict[Any, Subgraph] = {}
        readers: dict[Any, list[tuple[Subgraph | None, Edge]]] = defaultdict(list)
        for edge in self.tensors:
            readers[edge[0]].append((None, edge))
        for node in reversed(_inputs_first(list(readers))):
            first, *others = dict.fromkeys(part for part, _ in readers[node])
            if hasattr(node, "variable"):
                self.tensors[node, 0] = node.variable
            elif first is None or others:
                owners[node] = Subgraph(list(dict.fromkeys(edge for _, edge in readers[node])))
            else:
                owners[node] = first
            for part, edge in readers[node]:
                if part is not None and part is not owners.get(node) and edge not in part.inputs:
                    part.inputs.append(edge)
            for edge in node.next_functions:
                if edge[0] is not None:
                    readers[edge[0]].append((owners[node], edge))
        return owners

    def _try_out(self, bases: Sequence[StandIn], owners: Mapping[Any, Subgraph]) -> None:
        """One backward pass shows what each part has saved, and that autograd has every derivative."""
        running: list[Subgraph] = []

        def enter(node: Any, gradients: Sequence[Tensor | None]) -> None:
            running.append(owners[node])
            self.likes |= {(node, place): x for place, x in enumerate(gradients) if x is not None}

        def unpack(place: int) -> Tensor:
            running[-1].saved.append(place)
            return self.saved[place]

        given = [input_at(-1, ((x.shape, x.stride(), x.dtype, x.device, 0), False, False, False)) for x in bases]
        leaves = [x for x in self.tensors.values() if x.home.is_input]
        try:
            with self._backward({node: partial(enter, node) for node in owners}, unpack), self.recorder.recording():
                torch.autograd.grad(bases, leaves, given, retain_graph=True, allow_unused=True)
        except PYTORCHS_ERRORS as error:
            raise Unsupported(f"autograd cannot derive its backward pass: {error}") from error
        if any(edge not in self.likes for part in self.parts for edge in part.outputs):
            raise Unsupported("two of its results share a value that gets no gradient")
        for part in self.parts:
            part.saved = sorted(set(part.saved))

    @contextlib.contextmanager
    def _backward(self, hooks: Mapping[Any, Callable[..., Any]], unpack: Callable[[int], Tensor]) -> Iterator[None]:
        """Nothing of this caller's state may reach a recording that serves others too."""
        with contextlib.ExitStack() as stack:
            for node, hook in hooks.items():
                stack.enter_context(node.register_prehook(hook))
            stack.callback(setattr, self._interpreter, "unpack", None)
            self._interpreter.unpack = unpack
            stack.enter_context(State(False, (), self._interpreter.state.default_dtype).entered())
            stack.enter_context(without_compiled_autograd())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            yield


def _node_of(view: StandIn) -> Any:
    try:
        return view.grad_fn
    except RuntimeError as error:  # eager raises it only once the view is used
        raise Unsupported("it returns one of several views of a tensor that it has written since") from error


def _stopped(gradients: Sequence[Tensor | None]) -> tuple[None, ...]:
    return (None,) * len(gradients)


def _bases(results: Sequence[StandIn]) -> list[StandIn]:
    """The whole tensors behind those results that are computed and need a gradient."""
    bases: dict[Any, StandIn] = {}
    for result in (result for result in results if result.requires_grad and not result.home.is_input):
        base = base_of(result)
        if not isinstance(base, StandIn) or base.views or base.grad_fn is None:
            raise Unsupported("it gives a gradient to a tensor that it has detached")
        bases[base.home] = base
    return list(bases.values())


def _inputs_first(roots: list[Any]) -> list[Any]:
    done: dict[Any, None] = {}
    pending = roots[::-1]
    while pending:
        if missing := [node for node, _ in pending[-1].next_functions if node is not None and node not in done]:
            pending.append(missing[0])
        else:
            done[pending.pop()] = None
    return list(done)
