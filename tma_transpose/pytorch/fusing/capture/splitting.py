"""Divides a graph into runs of our operations and the calls that PyTorch keeps.

Each call is tried on stand-ins. Ours wait until PyTorch needs a result of theirs, or makes a call that may write.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tma_transpose.errors import NoKernels, Unsupported
from tma_transpose.pytorch.fusing.gradients.rewriting import is_rewritten, writable
from tma_transpose.pytorch.fusing.planners import Planner
from tma_transpose.pytorch.fusing.recording import calls
from tma_transpose.pytorch.fusing.recording.indexing import INDEXING
from tma_transpose.pytorch.fusing.recording.interpreting import Interpreter, State
from tma_transpose.pytorch.fusing.recording.makers import NUMBER, input_at
from tma_transpose.pytorch.fusing.recording.recorder import Recorder, is_dense, name_of
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn
from tma_transpose.pytorch.fusing.recording.translation import POINTWISE
from tma_transpose.pytorch.fusing.recording.trees import leaves
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.runtime.dispatcher_private import dispatching_to, is_mutating, whole_dispatcher

PLAIN_COPIES = ("clone", "_to_copy", "copy", "fill", "zero")
MANY_ELEMENTS = 2**20  # from here on, eager's kernels lose more on a broadcast than our launch costs


class Run(NamedTuple):
    nodes: list[fx.Node]
    is_faster: bool  # than eager's kernels
    last: fx.Node  # that computes anything
    rewritten: frozenset[fx.Node] = frozenset()  # the inputs that it writes with a gradient
    writes: tuple[int, ...] = ()  # the places of the calls that write into an input


class Pass(NamedTuple):
    """A kernel of eager's that depends on an input."""

    device: torch.device
    is_at_full_speed: bool


class _Trial(Recorder):
    def __init__(self) -> None:
        super().__init__(lambda _: True)
        self.passes: list[Pass] = []
        self.writes = self.writes_input = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with whole_dispatcher(), dispatching_to(_Counting(self)):
            yield


class _Counting(NamedTuple):
    """It sees eager's own operations, and not those that spell them."""

    trial: _Trial

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        amaxes = len(self.trial.amaxes)
        result = self.trial.__torch_dispatch__(op, types, args, kwargs)
        tensors = list(leaves(StandIn, (result, args)))
        if is_mutating(op):
            self.trial.writes = True
            self.trial.writes_input |= len(self.trial.amaxes) > amaxes or any(x.home.is_dirty for x in tensors)
        is_computed = not op.is_view and name_of(op) != "_unsafe_view"
        if is_computed and not all(x.home.is_constant for x in leaves(StandIn, args if result is None else result)):
            self.trial.passes.append(Pass(tensors[0].device, _is_at_full_speed(name_of(op).rstrip("_"), *tensors)))
        return result


def _is_at_full_speed(name: str, result: Tensor, *operands: Tensor) -> bool:
    """Eager's kernels are, where they can take every tensor as one long row. Its casts to fp8 do not saturate."""
    if name == "cat" or name in INDEXING:
        return all(x.is_contiguous() for x in operands)
    is_fp8 = result.is_floating_point() and result.itemsize == 1
    if is_fp8 or not (name in POINTWISE or name in PLAIN_COPIES) or not is_dense(result):
        return False
    whole = [x for x in operands if x.numel() == result.numel() or (x.numel() > 1 and result.numel() >= MANY_ELEMENTS)]
    return all(_long_strides(x) == _long_strides(result) for x in whole)


def _long_strides(x: Tensor) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


class Split:
    """`steps` are nodes and runs, in their order. `refusals` says why PyTorch has each call of a tensor's.

    With `keeps_order` nothing waits, since saved-tensor hooks see the order.
    """

    def __init__(self, nodes: Sequence[fx.Node], planner: Planner, keeps_order: bool = False) -> None:
        self.steps: list[fx.Node | Run] = []
        self.refusals: list[Unsupported] = []
        self.writing: set[fx.Node] = set()  # of those in runs
        self.writing_inputs: set[fx.Node] = set()
        self._keeps_order, self._planner = keeps_order, planner
        self._places = {node: place for place, node in enumerate(nodes)}
        self._trial = _Trial()
        self._interpreter = Interpreter(self._trial, State.present())
        self._waiting: dict[fx.Node, list[fx.Node]] = {}  # each with all that it shares a value with
        self._passes: dict[fx.Node, list[Pass]] = {}
        self._is_ordered = keeps_order  # so that those that wait must go together
        with self._interpreter.state.entered():
            for node in nodes:
                self._add(node)
        self._flush()

    def _add(self, node: fx.Node) -> None:
        needed = [one for one in node.all_input_nodes if one in self._waiting]
        if (calls.gives_numbers(node) or calls.takes_data(node)) and not needed:
            self.steps.append(node)
        elif (refusal := self._try(node)) is None and not self._would_pass_a_save():
            self._wait(node)
        elif refusal is None or self._is_in_the_way(node):
            self._flush()
            self._add(node)
        else:
            self._flush(needed if calls.only_reads(node) and not self._is_ordered else None)
            self.steps.append(node)
            if calls.has_tensors(node) and not (calls.takes_apart(node) or calls.takes_data(node)):
                self.refusals.append(type(refusal)(f"{calls.described(node)}: {refusal}"))

    def _would_pass_a_save(self) -> bool:
        """A checkpoint's second pass stops at its last saved tensor, before any later write into an input."""
        earlier = self._waiting if self._keeps_order and self._trial.writes_input else ()
        return any(example.description[1] for example in leaves(calls.Example, list(map(calls.example_of, earlier))))

    def _is_in_the_way(self, node: fx.Node) -> bool:
        """Whether what waits is the only cause of its refusal, as where it reads an input that that writes."""
        return self._try(node, Interpreter(_Trial(), self._interpreter.state)) is None

    def _try(self, node: fx.Node, interpreter: Interpreter | None = None) -> Unsupported | None:
        interpreter, self._trial.passes = interpreter or self._interpreter, []
        self._trial.writes = self._trial.writes_input = False
        if not (calls.is_recordable(node) or calls.changes_state(node)):
            return Unsupported("our kernels do not have this operation")
        try:
            for one in () if calls.changes_state(node) else node.all_input_nodes:
                if one not in interpreter.values:
                    interpreter.values[one] = _stand_in_for(calls.example_of(one))
            if (number := calls.changing_number(node)) is not None and number not in self._waiting:
                interpreter.numbers[number] = input_at(0, NUMBER)
            saved_before = len(interpreter.saved)
            interpreter.run(node)
            if self._keeps_order and _saves_and_then_writes(interpreter, saved_before):
                raise Unsupported("a checkpoint would repeat this write into an input, where eager stops before it")
            if calls.example_of(node) is None and interpreter.values.get(node) is not None:
                raise Unsupported("its result is not an ordinary tensor")
        except Unsupported as refusal:
            return type(refusal)(*refusal.args)
        return None

    def _wait(self, node: fx.Node) -> None:
        self._passes[node] = self._trial.passes
        self.writing.update([node] * self._trial.writes)
        self.writing_inputs.update([node] * self._trial.writes_input)
        self._is_ordered |= calls.changes_state(node) or self._trial.writes_input
        groups = {id(group): group for one in node.all_input_nodes if (group := self._waiting.get(one))}
        *smaller, largest = sorted([[node], *groups.values()], key=len)
        for group in smaller:
            largest += group
        self._waiting |= {one: largest for group in (*smaller, [node]) for one in group}

    def _flush(self, needed: Sequence[fx.Node] | None = None) -> None:
        """All that waits, or the groups of those that are needed."""
        groups = list({id(self._waiting[n]): self._waiting[n] for n in self._waiting if needed is None}.values())
        groups += {id(self._waiting[n]): self._waiting[n] for n in needed or ()}.values()
        nodes = self._in_order(groups)
        if self._is_ordered:
            for piece in _with_state_restored(nodes):
                self._emit([piece])
        else:
            self._emit(groups)
        for node in nodes:
            del self._waiting[node]
            self._interpreter.values.pop(node, None)
        if needed is None:
            self._interpreter.values.clear()
            self._interpreter.numbers.clear()
            self._is_ordered = self._keeps_order

    def _emit(self, groups: Sequence[list[fx.Node]]) -> None:
        faster, slower = list[list[fx.Node]](), list[list[fx.Node]]()
        for group in groups:
            passes = [one for node in group for one in self._passes[node]]
            if not any(self._planner.gives_verdict or has_kernels(one.device) for one in passes):
                self.steps += self._in_order([group])
            else:
                is_slower = len(passes) == 1 and passes[0].is_at_full_speed and not self._planner.takes_slower_runs
                (slower if is_slower else faster).append(group)
        readers = Counter(one for group in (*faster, *slower) for one in _inputs_of(group))
        for group in slower:  # one kernel reads an input once
            if any(readers[one] > 1 for one in _inputs_of(group)):
                faster.append(group)
            else:
                self._emit_run([group], is_faster=False)
        self._emit_run(faster, is_faster=True)

    def _emit_run(self, groups: Sequence[list[fx.Node]], is_faster: bool) -> None:
        if nodes := self._in_order(groups):
            last = next(node for node in nodes[::-1] if self._passes[node])
            rewritten = (one for one in _inputs_of(nodes) if is_rewritten(self._interpreter.values.get(one)))
            writes = (place for place, node in enumerate(nodes) if node in self.writing_inputs)
            self.steps.append(Run(nodes, is_faster, last, frozenset(rewritten), tuple(writes)))

    def _in_order(self, groups: Sequence[list[fx.Node]]) -> list[fx.Node]:
        return sorted((node for group in groups for node in group), key=self._places.__getitem__)


def _saves_and_then_writes(interpreter: Interpreter, saved_before: int) -> bool:
    """In its last call, as `x.mul_(y)` does. `x.relu_()` saves its result."""
    writes = isinstance(interpreter.recorder, _Trial) and interpreter.recorder.writes_input
    return writes and not all(x.home.written for x in interpreter.saved[saved_before:])


def _inputs_of(group: Sequence[fx.Node]) -> set[fx.Node]:
    return {one for node in group for one in node.all_input_nodes if one.meta["has_tensors"]} - set(group)


def _stand_in_for(example: Any) -> Any:
    if type(example) is calls.Example:
        if 0 in example.description[0][0]:
            raise NoKernels("its tensor is empty")
        return writable(input_at(0, example.description))
    if example is None or any(True for _ in leaves((calls.Example, type(None)), example)):
        raise Unsupported("it is given something other than a plain tensor or a number")
    return example


def _with_state_restored(nodes: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    """In pieces that leave grad mode and autocast as they found them. Any other change is a piece by itself."""
    grad_modes = [node for node in nodes if calls.changes_state(node) and calls.name_of(node) == calls.GRAD_MODE]
    own = set(nodes)
    autocasts = (node for node in nodes if calls.changes_state(node) and calls.name_of(node) != calls.GRAD_MODE)
    ends = [node for node in autocasts if not own.intersection([*node.users, *node.all_input_nodes])]
    ends += grad_modes[-1:] * (len(grad_modes) % 2)
    piece: list[fx.Node] = []
    for node in nodes:
        if node in ends:
            yield from (*_with_state_restored(piece), [node])
            piece = []
        else:
            piece.append(node)
    yield from _with_state_restored(piece) if ends else [piece]
