"""Rejects a TMA box that is cut from a merge of broadcast and real axes.

Such a box runs off the end of the small operand, and TMA fills in zeros where the values should repeat.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tma_transpose.errors import ValidationError


@dataclass(frozen=True)
class Axis:
    group: int  # the same for axes that line up across tensors, and for a broadcast and what stretches it
    loop: int  # coarser: it also joins a merge with a broadcast to its real half, as inlining does
    is_broadcast: bool
    extent: int | None  # None where it is symbolic


@dataclass(frozen=True)
class Transform:
    kind: str  # "Split", "Merge", "Swizzle", ...
    inputs: tuple[str, ...]  # outermost first
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class TmaCopy:
    """The tensor that a TMA load or store writes."""

    name: str
    logical: tuple[str, ...]
    box: tuple[str, ...]


@dataclass(frozen=True)
class AxisGraph:
    axes: Mapping[str, Axis]
    transforms: tuple[Transform, ...]
    copies: tuple[TmaCopy, ...]

    @cached_property
    def makers(self) -> dict[str, Transform]:
        return {axis: transform for transform in self.transforms for axis in transform.outputs}

    @cached_property
    def uses(self) -> dict[str, list[Transform]]:
        uses = defaultdict(list)
        for transform in self.transforms:
            for axis in transform.inputs:
                uses[axis].append(transform)
        return uses

    def origins(self, axis: str) -> frozenset[int]:
        """The groups of the untransformed axes that it derives from."""
        if axis not in self.makers:
            return frozenset([self.axes[axis].group])
        return frozenset().union(*map(self.origins, self.makers[axis].inputs))


def check_broadcast_interference(graph: AxisGraph) -> None:
    """`graph` comes from `tma_transpose.axis_graph(fusion)`, whose example shows both calls."""
    if not isinstance(graph, AxisGraph):
        raise TypeError(f"graph must come from tt.axis_graph(fusion), and is a {type(graph).__name__}")
    # A broadcast that no real axis ever stretches repeats nothing.
    stretched = {axis.group for axis in graph.axes.values() if not axis.is_broadcast and axis.extent != 1}
    merges = {t: [graph.origins(axis) & stretched for axis in t.inputs] for t in graph.transforms if t.kind == "Merge"}
    for copy in graph.copies:
        real = set().union(*(graph.origins(axis) for axis in copy.logical if not graph.axes[axis].is_broadcast))
        box = {graph.axes[axis].loop for axis in copy.box}
        for merge, (outer, inner) in merges.items():
            if outer | inner <= real or not (outer | inner) & real:
                continue
            spans = [span for axis, span in _pieces(graph, merge.outputs[0], 1) if graph.axes[axis].loop in box]
            row = graph.axes[merge.inputs[1]].extent if inner <= real else None
            if not all(row and span and row % span == 0 for span in spans):
                reach = f"spans {max(filter(None, spans))} elements of rows of {row}" if row and all(spans) else None
                raise ValidationError(
                    f"{copy.name}: its TMA box is cut from a merge of broadcast and real axes, and "
                    f"{reach or 'is not known to stay within a row'}, so it would load zeros in place of repeats. "
                    "Use plain loads for it, or split the axes into tiles before merging them."
                )


def _pieces(graph: AxisGraph, axis: str, stride: int | None) -> Iterator[tuple[str, int | None]]:
    """Each axis cut from `axis`, with how many elements of the merge it spans, where that is known."""
    for transform in graph.uses[axis]:
        is_split, inside = transform.kind == "Split", stride
        for piece in reversed(transform.outputs):
            extent = graph.axes[piece].extent
            span = inside * extent if is_split and inside and extent else None
            yield piece, span
            yield from _pieces(graph, piece, inside if is_split else None)
            inside = span
