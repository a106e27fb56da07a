"""Deals what a recording has computed to kernels, and lists those with PyTorch's calls as plain data.

Results of one size share a kernel. What reads the work of another kernel, or of PyTorch, is in a later round.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.pytorch.fusing.recording.makers import Constant
from tma_transpose.pytorch.fusing.recording.nodes import Memory, Node, Origin, TorchCall, beneath, place_of
from tma_transpose.pytorch.fusing.recording.outline import Forms, Outline, Write
from tma_transpose.pytorch.fusing.recording.stand_ins import StandIn
from tma_transpose.pytorch.fusing.recording.symbolic import hint
from tma_transpose.pytorch.fusing.recording.trees import leaves, mapped

Amax = tuple[Origin, Node]


@dataclass(frozen=True)
class Slot:
    """The place of a value while a schedule runs. The inputs have the first ones."""

    index: int


class Launch(NamedTuple):
    device: torch.device
    forms: Forms
    numbers: tuple[tuple[int, ...], tuple[int, ...]]
    sources: tuple[Slot, ...]
    results: tuple[Slot, ...]


class Apply(NamedTuple):
    """A call that PyTorch makes, with no autocast."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    has_gradient: bool
    results: tuple[Slot]


class Check(NamedTuple):
    """The inputs that a schedule writes must share no memory with each other, or with others that it reads."""

    written: tuple[Slot, ...]
    read: tuple[Slot, ...]


class Schedule(NamedTuple):
    steps: tuple[Any, ...]
    last_uses: tuple[tuple[int, ...], ...]  # for each step, the slots that are free after it
    results: tuple[Any, ...]
    made: int  # slots, beyond those of the inputs


class Scheduler:
    """`check` raises Unsupported for a launch that no kernel can take."""

    def __init__(self, input_count: int, check: Callable[[Launch], object]) -> None:
        self.steps: list[Any] = []
        self._input_count = self._count = input_count
        self._check = check
        self._slots: dict[Any, Slot] = {}
        self._rounds: dict[Memory, int] = {}
        self._read: set[Memory] = set()
        self._overwritten: set[Memory] = set()

    def make(self, wanted: Iterable[Memory], written: Sequence[StandIn] = (), amaxes: Sequence[Amax] = ()) -> None:
        """`written` are the inputs with a new value."""
        pairs = (x.home.written for x in written if x.home.written)
        writes = [Write(target.source(), place_of(target.layout_), value) for target, value in pairs]
        values = *(write.value for write in writes), *(value for _, value in amaxes)
        last = max([*map(self._round_of, wanted), *map(self._round_after, values)], default=0)
        targets = [(x.home.written[0] if x.home.written else x).source() for x in written if x.home.is_dirty]
        if changed := [*targets, *(cell for cell, _ in amaxes)]:
            own = {target.memory for target in targets}
            if any(cell.memory in self._rounds or cell.memory in own for cell, _ in amaxes):
                raise Unsupported("it computes with the tensor that holds its amax")
            read = (Origin(memory) for memory in self._rounds if memory.position is not None and memory not in own)
            slots = tuple(map(self.slot_of, changed))
            self.steps.append(Check(slots, tuple(self.slot_of(x) for x in read if not x.memory.is_number)))
        in_round = defaultdict(list)
        for memory, when in self._put_off({_size_of(value): last for value in values}).items():
            in_round[when].append(memory)
        for now in range(last + 1):
            self._take_round(in_round[now], *((writes, amaxes) if now == last else ((), ())))
        if changed:
            self.apply(torch.autograd.graph.increment_version, slots)

    def slot_of(self, source: Origin, has_gradient: bool = False) -> Slot:
        memory = source.memory
        slot = self._slots[memory] if memory.position is None else Slot(memory.position)
        for view in source.views:
            if (key := (slot, view, has_gradient)) not in self._slots:
                self._slots[key] = self._call(view, (slot,), has_gradient and view.has_gradient)
            slot = self._slots[key]
        return slot

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Slot:
        return self._call(TorchCall(function, args, kwargs))

    def own(self, results: Iterable[StandIn]) -> None:
        """The caller may write a result, so one that is a constant of ours is copied."""
        for memory in {x.home.in_memory(): None for x in results}:
            if memory.made_by and type(memory.made_by.function) is Constant:
                self._slots[memory] = self.apply(Tensor.clone, self._slots[memory])

    def result_of(self, x: StandIn) -> Slot:
        return self.slot_of(x.source(), has_gradient=True)

    def finish(self, results: Any) -> Schedule:
        needed, last_uses = {slot.index for slot in leaves(Slot, results)}, []
        for step in reversed(self.steps):
            used = {slot.index for slot in leaves(Slot, step) if slot.index >= self._input_count}
            last_uses.append(tuple(sorted(used - needed)))
            needed |= used
        return Schedule(tuple(self.steps), tuple(last_uses[::-1]), _frozen(results), self._count - self._input_count)

    def _new_slot(self) -> Slot:
        self._count += 1
        return Slot(self._count - 1)

    def _call(self, call: TorchCall, first: tuple[Slot, ...] = (), has_gradient: bool = False) -> Slot:
        args, kwargs = _frozen(mapped(Origin, self.slot_of, (call.args, list(call.kwargs.items()))))
        self.steps.append(Apply(call.function, (*first, *args), kwargs, has_gradient, (slot := self._new_slot(),)))
        return slot

    def _round_of(self, memory: Memory) -> int:
        if memory not in self._rounds:
            self._read.update(source.memory for source in memory.sources)
            earlier = (self._round_of(source.memory) + 1 for source in memory.sources)
            self._rounds[memory] = self._round_after(memory.value) if memory.value else max(earlier, default=0)
        return self._rounds[memory]

    def _round_after(self, value: Node) -> int:
        """Within a round, PyTorch's calls come before the kernels."""
        self._read.update(read := list(_read_by(value)))
        return max((self._round_of(memory) + bool(memory.value) for memory in read), default=0)

    def _put_off(self, last_of: dict[Any, int]) -> dict[Memory, int]:
        """The rounds, once each result that nothing reads has joined a kernel of its size that is to run anyway."""
        sizes = {memory: _size_of(memory.value) for memory in self._rounds if memory.value}
        read = {memory.value or memory for memory in self._read}  # a `quantize` has several results
        fixed = defaultdict(set)
        for memory, size in sizes.items():
            last_of[size] = max(last_of.get(size, 0), self._rounds[memory])
            fixed[size].update([self._rounds[memory]] * (memory.value in read))
        free = ((memory, size) for memory, size in sizes.items() if memory.value not in read)
        joinable = ((m, [when for when in fixed[size] if when >= self._rounds[m]], last_of[size]) for m, size in free)
        return self._rounds | {memory: min(rounds, default=last) for memory, rounds, last in joinable}

    def _take_round(self, memories: Sequence[Memory], writes: Sequence[Write], amaxes: Sequence[Amax]) -> None:
        jobs: dict[Any, list[Any]] = {}  # what each value is stored as
        for memory in memories:
            if memory.made_by is not None:
                self._slots[memory] = self._call(memory.made_by)
            elif (value := memory.value) is not None:
                jobs |= {value: list(value.results)} if value.name == "quantize" else {memory: [memory]}
        groups: dict[Any, list[list[Any]]] = defaultdict(list)
        for job in (*jobs.values(), *([write] for write in writes)):
            groups[_size_of(job[0].value)].append(job)
        if not groups.keys() >= {_size_of(value) for _, value in amaxes}:
            raise Unsupported("it takes an amax, and returns nothing that it computes of that size")
        # What writes an input goes last, so that the others have read it.
        for size, group in sorted(groups.items(), key=lambda item: type(item[1][-1][0]) is Write):
            self._launch(group, [amax for amax in amaxes if _size_of(amax[1]) == size])

    def _launch(self, jobs: list[list[Any]], amaxes: Sequence[Amax]) -> None:
        """One kernel, unless that cannot hold them all."""
        stored = [one for job in sorted(jobs, key=len) for one in job]
        outline = Outline(stored, amaxes)
        try:
            self._check(Launch(outline.device, outline.forms, hint(outline.numbers), (), ()))
        except Unsupported as refusal:
            if len(jobs) == 1 or isinstance(refusal, InvalidParams):
                raise
        else:
            self._add(outline, stored)
            return
        self._launch(jobs[: len(jobs) // 2], amaxes)
        self._launch(jobs[len(jobs) // 2 :], ())

    def _add(self, outline: Outline, stored: Sequence[Memory | Write]) -> None:
        if any(source.memory in self._overwritten for source in outline.sources):
            raise Unsupported("one of its kernels would read an input that another has overwritten")
        self._overwritten |= {one.target.memory for one in stored if isinstance(one, Write)}
        sources = tuple(map(self.slot_of, outline.sources))
        results = {one: self._new_slot() for one in stored if isinstance(one, Memory)}
        self._slots |= results
        self.steps.append(Launch(outline.device, outline.forms, outline.numbers, sources, tuple(results.values())))


def _size_of(value: Node) -> tuple[int, torch.device]:
    """With no guard: planning refuses a kernel whose results differ in size."""
    return prod(hint(value.shape)), value.device


def _read_by(value: Node) -> Iterator[Memory]:
    for node in beneath([value]):
        if node.name == "load":
            yield node.args[0]
        elif node.name == "quantize" and len(node.args) > 3:
            yield node.args[3].memory


def _frozen(tree: Any) -> Any:
    return tuple(map(_frozen, tree)) if isinstance(tree, tuple | list) else tree
