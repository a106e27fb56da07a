"""The forward pass of a run: from the description of its inputs to its schedule."""

from collections.abc import Callable, Sequence, Set
from functools import lru_cache, partial
from typing import Any

import torch
from torch import fx

from tma_transpose.errors import NoKernels, Unsupported
from tma_transpose.pytorch.fusing.gradients.attaching import Attach, attach_step, attaching
from tma_transpose.pytorch.fusing.gradients.backward import Backwards, Derivation
from tma_transpose.pytorch.fusing.gradients.parts import AutogradGraph
from tma_transpose.pytorch.fusing.gradients.rewriting import check_writes, is_rewritten, writable
from tma_transpose.pytorch.fusing.gradients.saving import Saving, is_number
from tma_transpose.pytorch.fusing.planners import DryKernel, Planner
from tma_transpose.pytorch.fusing.programs import Action, Key, Program, linked
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.fusing.recording.interpreting import Interpreter, State
from tma_transpose.pytorch.fusing.recording.makers import NOT_PLAIN, NUMBER, describe, input_at
from tma_transpose.pytorch.fusing.recording.recorder import Recorder
from tma_transpose.pytorch.fusing.recording.scheduling import Launch, Schedule, Scheduler, Slot
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.runtime.signature import NO_MEMORY
from tma_transpose.runtime.torch_private import current_stream, is_below_autograd, saved_tensor_hooks

REMEMBERED_RECORDINGS = 4  # for their backward passes


class NotPlain(Unsupported):
    """No part of a run can take such a tensor."""


class MustEnd(Unsupported):
    """The run must end after `args[0]` of its calls."""


class Forward:
    """A key says whether there are no saved-tensor hooks and no autograd, and then describes each input.

    Dynamo's guards fix the rest of the thread's state, so the first call gives it.
    """

    def __init__(
        self, nodes: Sequence[fx.Node], rewritten: Set[fx.Node], planner: Planner, state: State | None
    ) -> None:
        self._rewritten = rewritten
        self._nodes, self._planner, self._state, own = nodes, planner, state, set(nodes)
        uses = ((one, one is calls.changing_number(node)) for node in nodes for one in node.all_input_nodes)
        self._uses = list({use: None for use in uses if use[0] not in own})
        self.inputs = [node for node, _ in self._uses]
        self.results = [node for node in nodes if not own.issuperset(node.users)]
        self._describers = [_describer(*use) for use in self._uses]
        self._remembered = lru_cache(REMEMBERED_RECORDINGS)(lambda key, _: self._derive(key))
        self._backwards = Backwards(lambda key: self._derived(key)[0], planner.backward, planner.any_speed)

    def key_of(self, args: Sequence[Any]) -> Key:
        key = [saved_tensor_hooks() is None, is_below_autograd()]
        for place, describer in enumerate(self._describers):
            key.append(describer(args[place]))
        return tuple(key)

    def is_dry(self, key: Key) -> bool:
        """Whether its kernels are only planned."""
        return self._planner.only_asks or not all(map(has_kernels, _devices_in(key)))

    def record(self, key: Key) -> Schedule:
        is_dry = self.is_dry(key)
        if is_dry and not self._planner.gives_verdict:
            raise NoKernels("its tensors are on a device that has no TMA kernels")
        if any(item is NOT_PLAIN for item in key):
            raise NotPlain("a tensor is sparse, nested or of a subclass")
        for sizes, _, _, device, address in (item[0] for item in key if type(item) is tuple):
            if 0 in sizes or (address >= NO_MEMORY and device.type != "meta"):
                raise NoKernels("a tensor has no memory")
        derivation, interpreter, results = self._derived(key)
        graph, has_hooks = derivation.graph, not key[0]
        saved = [x for x in graph.saved if has_hooks and not is_number(x)]
        kept = [source.memory for saving in derivation.savings for source, _ in saving.kept]
        wanted = [*(x.home.in_memory() for x in (*leaves(StandIn, results), *saved)), *kept]
        scheduler = Scheduler(len(self.inputs), self._planner.dry if is_dry else self._planner.forward)
        check_writes(scheduler, inputs := self._inputs_in(interpreter), graph, derivation.savings)
        scheduler.make(wanted, inputs, interpreter.recorder.amaxes)
        scheduler.own(leaves(StandIn, results))
        if graph.parts or saved:
            numbers = list(map(Slot, derivation.numbers))
            scheduler.steps.append(attach_step(scheduler, graph, derivation.savings, numbers, has_hooks))
        return scheduler.finish(mapped(StandIn, scheduler.result_of, results))

    def link(self, schedule: Schedule, key: Key) -> Program:
        def link_attach(attach: Attach) -> Action:
            return attaching(attach, lambda at: partial(self._backwards, key, at, len(attach.nodes[at].handles)))

        return linked(schedule, self._planner.forward, link_attach)

    def link_dry(self, schedule: Schedule) -> tuple[Program, list[DryKernel]]:
        def prepare(launch: Launch) -> DryKernel:
            kernels.append(self._planner.dry(launch))
            return kernels[-1]

        kernels: list[DryKernel] = []
        return linked(schedule, prepare, lambda _: lambda _: None), kernels

    def _inputs_in(self, interpreter: Interpreter) -> list[StandIn]:
        return list(leaves(StandIn, [interpreter.values.get(node) for node in dict.fromkeys(self.inputs)]))

    def _derived(self, key: Key) -> tuple[Derivation, Interpreter, list[Any]]:
        if any(True for _ in leaves(torch.SymInt, key)):
            return self._derive(key)
        # A node of autograd's runs on the stream on which it was recorded.
        streams = tuple(current_stream(device.index) for device in _devices_in(key) if device.type == "cuda")
        return self._remembered(key, streams)

    def _derive(self, key: Key) -> tuple[Derivation, Interpreter, list[Any]]:
        has_no_hooks, has_no_autograd, *described = key
        self._state = self._state or State.present()
        interpreter = Interpreter(Recorder((lambda _: True) if self.is_dry(key) else has_kernels), self._state)
        with self._state.entered():
            for place, ((node, _), item) in enumerate(zip(self._uses, described, strict=True)):
                if item is NUMBER:
                    interpreter.numbers[node] = input_at(place, item)
                elif type(item) is tuple:
                    x = input_at(place, (item[0], item[1] and not has_no_autograd, *item[2:]))
                    interpreter.values[node] = writable(x) if node in self._rewritten else x
                else:
                    interpreter.values[node] = float(item) if type(item) is str else item
            for node in self._nodes:
                interpreter.run(node)
            if interpreter.state != self._state:
                raise Unsupported("it leaves grad mode or autocast changed")
            results = [_without_sizes(interpreter.values[node]) for node in self.results]
            rewritten = filter(is_rewritten, self._inputs_in(interpreter))
            graph = AutogradGraph(interpreter, list(leaves(StandIn, results)), list(rewritten))
            self._end_at_read_views(graph, interpreter)
            savings = [Saving(graph, part, keeps_all=not has_no_hooks) for part in graph.parts]
        numbers = [place for place, item in enumerate(described) if item is NUMBER]
        return Derivation(graph, savings, numbers), interpreter, results

    def _end_at_read_views(self, graph: AutogradGraph, interpreter: Interpreter) -> None:
        """A hook on such a view must see all of its gradient, so what reads it takes the real view as an input.

        No hook can see what read it before its last write.
        """
        own, read, values = set(self._nodes), set(map(id, graph.read_views)), interpreter.values
        handed_out = (node for node in self.results if not all(map(calls.only_reads, node.users.keys() - own)))
        seen = read & {id(x) for node in handed_out for x in leaves(StandIn, values[node])}
        for count, node in enumerate(self._nodes if seen else (), 1):
            for x in (x for x in leaves(StandIn, values.get(node)) if id(x) in seen):
                raise MustEnd(max(count, self._nodes.index(interpreter.last_writes.get(x.home, node)) + 1))


def _devices_in(key: Key) -> set[torch.device]:
    """A CPU tensor with no axes goes with any."""
    signatures = (item[0] for item in key if type(item) is tuple)
    return {device for sizes, _, _, device, _ in signatures if sizes or device.type != "cpu"}


def _without_sizes(result: Any) -> Any:
    """A Size takes no symbols of ours."""
    return tuple(result) if type(result) is torch.Size else result


def _describer(node: fx.Node, is_changing: bool) -> Callable[[Any], Any]:
    if is_changing:
        return _describe_changing
    describers: dict[type, Callable[[Any], Any]] = {calls.Example: describe, float: repr, tuple: torch.Size}
    return describers.get(type(calls.example_of(node)), _itself)  # a float's text tells 0.0 from -0.0


def _describe_changing(number: float) -> Any:
    return NUMBER if type(number) is float or abs(number) <= 2**53 else number


def _itself(item: Any) -> Any:
    return item
