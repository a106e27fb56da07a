"""Deals the results of a recording to kernels, and runs those.

Results of one size share a kernel. Whatever PyTorch has to make first puts what depends on it in a later round.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.pytorch.fusing.nodes import Memory, Node, Source, beneath, viewed
from tma_transpose.pytorch.fusing.outline import Amax, Outline
from tma_transpose.pytorch.fusing.stand_ins import StandIn
from tma_transpose.runtime.signature import bytes_of
from tma_transpose.runtime.torch_private import has_memory, without_autocast

Launch = Callable[[Sequence[Any]], Sequence[Tensor]]  # from a kernel's arguments to its results
Prepared = tuple[Launch, Sequence[Any]]  # with the `arguments` of its analysis
Prepare = Callable[[Outline], Prepared]
Held = dict[Memory, Tensor]


@dataclass(frozen=True)
class Kernel:
    launch: Launch
    arguments: list[Any]  # numbers and Sources
    results: list[Memory]

    def __call__(self, held: Held) -> None:
        arguments = [viewed(held[a.memory], a.views) if type(a) is Source else a for a in self.arguments]
        held.update(zip(self.results, self.launch(arguments), strict=True))


class Execution:
    """`memories` are the whole tensors that it makes, of which `results` are views, or else of inputs."""

    def __init__(
        self, results: Sequence[StandIn], prepare: Prepare, amaxes: Sequence[tuple[StandIn, StandIn]] = ()
    ) -> None:
        self.results = [result.source() for result in results]
        self.memories = list({source.memory: None for source in self.results if source.memory.position is None})
        self._prepare, self._rounds = prepare, dict[Memory, int]()
        cells = [Amax(cell.source(), x.read()) for cell, x in amaxes]
        self._cells = [amax.cell for amax in cells]
        for memory in (source.memory for source in self.results):
            self._round_of(memory)
        for memory in (memory for amax in cells for memory in _read_by(amax.value)):
            self._round_of(memory)
        self._loaded = [memory for memory in self._rounds if memory.position is not None]
        if any(cell.memory.position is None or cell.memory in self._rounds for cell in self._cells):
            raise Unsupported(
                "it computes with the tensor that holds its amax; pass the cell as an argument of its own"
            )
        read = (*self._loaded, *(cell.memory for cell in self._cells))
        self.positions = {memory: memory.position for memory in read if memory.position is not None}
        self._steps = list(self._in_rounds(cells))

    def __call__(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Gives `memories`."""
        return list(map(self._made(inputs).__getitem__, self.memories))

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Gives `results`."""
        return self._results_in(self._made(inputs))

    def views(self, inputs: Sequence[Any], made: Sequence[Tensor]) -> list[Tensor]:
        return self._results_in(self._held(inputs) | dict(zip(self.memories, made, strict=True)))

    def _results_in(self, held: Held) -> list[Tensor]:
        return [viewed(held[memory], views) if views else held[memory] for memory, views in self.results]

    def _made(self, inputs: Sequence[Any]) -> Held:
        held = self._held(inputs)
        if cells := [viewed(held[cell.memory], cell.views) for cell in self._cells]:
            _refuse_shared_cells(cells, [held[memory] for memory in self._loaded])
        for step in self._steps:
            step(held)
        if cells:
            torch.autograd.graph.increment_version(cells)
        for memory in self.memories:
            if memory.is_kept:
                held[memory] = held[memory].clone()
        return held

    def _held(self, inputs: Sequence[Any]) -> Held:
        return {memory: inputs[position] for memory, position in self.positions.items()}

    def _round_of(self, memory: Memory) -> int:
        if memory not in self._rounds:
            if memory.value is not None:
                self._rounds[memory] = max(map(self._round_of, _read_by(memory.value)), default=0)
            else:
                self._rounds[memory] = max((self._round_of(source.memory) + 1 for source in memory.sources), default=0)
        return self._rounds[memory]

    def _in_rounds(self, amaxes: list[Amax]) -> Iterator[Callable[[Held], None]]:
        last = max(self._rounds.values(), default=0)
        for now in range(last + 1):
            groups: dict[tuple[int, torch.device], dict[Any, list[Memory]]] = defaultdict(dict)
            for memory in (memory for memory, when in self._rounds.items() if when == now):
                if memory.make is not None:
                    yield _made_by_pytorch(memory)
                elif (value := memory.value) is not None:
                    key, written = (value, list(value.results)) if value.name == "quantize" else (memory, [memory])
                    groups[prod(value.shape), value.device][key] = written
            for (size, _), jobs in groups.items():
                own = [amax for amax in amaxes if now == last and prod(amax.value.shape) == size]
                amaxes = [amax for amax in amaxes if amax not in own]
                yield from self._kernels(sorted(jobs.values(), key=len), own)
        if amaxes:
            raise Unsupported("it takes an amax, and returns nothing that it computes of that size")

    def _kernels(self, jobs: list[list[Memory]], amaxes: list[Amax]) -> list[Kernel]:
        """One, unless a kernel cannot hold them all."""
        results = [memory for job in jobs for memory in job]
        try:
            launch, arguments = self._prepare(outline := Outline(results, amaxes))
            return [Kernel(launch, outline.arguments(arguments), results)]
        except Unsupported as refusal:
            if len(jobs) == 1 or isinstance(refusal, InvalidParams):
                raise
        half = len(jobs) // 2
        return [*self._kernels(jobs[:half], amaxes), *self._kernels(jobs[half:], [])]


def _read_by(value: Node) -> Iterator[Memory]:
    for node in beneath([value]):
        if node.name == "load":
            yield node.args[0]
        elif node.name == "quantize" and len(node.args) > 3:
            yield node.args[3].memory


def _made_by_pytorch(memory: Memory) -> Callable[[Held], None]:
    make, layout = memory.make, memory.layout
    assert make is not None

    def step(held: Held) -> None:
        with without_autocast():  # whose casts are among the recorded steps
            made = make(*(viewed(held[source], views) for source, views in memory.sources))
        is_aligned = has_memory(made) and made.data_ptr() % memory.alignment == 0
        if (made.stride(), made.dtype) != (layout.stride(), layout.dtype) or not is_aligned:
            made = made.new_empty_strided(layout.shape, layout.stride(), dtype=layout.dtype).copy_(made)
        held[memory] = made

    return step


def _refuse_shared_cells(cells: list[Tensor], others: list[Tensor]) -> None:
    """In one kernel, the order in which it is raised and read would be lost."""
    for cell, other in (*combinations(cells, 2), *((cell, other) for cell in cells for other in others)):
        if not cell.is_meta and bytes_of(cell).start in bytes_of(other):
            raise Unsupported("the cell of its amax lies in another of its tensors")
