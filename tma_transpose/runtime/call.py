"""Runs an analysis on tensors: plans and compiles once, then allocates and launches on each call."""

from collections.abc import Sequence
from typing import Any

import torch

from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.problem import NO_TENSOR, Operand
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.planner import make_plan
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime import launch
from tma_transpose.runtime.arguments import Geometry, Numbers
from tma_transpose.runtime.torch_private import current_device, empty_strided_cuda

# All that a call takes from a shape: each result's sizes and strides; each pass's geometry; and for each result that
# overwrites an input, whether each load would read only the element that its thread writes, at the same address.
Measures = tuple[tuple[tuple[Numbers, Numbers], ...], tuple[Geometry, ...], tuple[Numbers, ...]]


class Call:
    """Only for inputs with the signatures that were analysed."""

    def __init__(
        self,
        analysis: Analysis,
        device: torch.device,
        params: TransposeParams | None = None,
        renderer: Renderer = OWN_RENDERER,
    ) -> None:
        self.plan = make_plan(analysis.problem, launch.gpu_of(device), params)
        self.arguments = analysis.arguments
        self.device, self._index = device, device.index if device.type == "cuda" else None
        self._launchers = [launch.Launcher(one, device, renderer) for one in self.plan.passes]
        self._results = analysis.results
        self.dtypes = [getattr(torch, result.tensor.dtype) for result in self._results]
        self._sources = [operand.position for operand in self.plan.problem.inputs]
        self._stored = [operand.position for operand in self.plan.problem.outputs]
        self._has_targets = any(result.overwrites is not None or result.amax_dtype for result in self._results)
        self._order = [p for p in analysis.order or range(len(self._results)) if self._results[p].is_returned]
        self.layouts, self.geometries, self.in_step = self.measures_for(analysis, self.plan)

    def measures_for(self, analysis: Analysis, plan: Plan) -> Measures:
        """Of any analysis whose plan has the same kernels."""
        passes = zip(self._launchers, plan.passes, strict=True)
        stores = plan.problem.outputs if self._has_targets else ()
        return (
            tuple((result.tensor.sizes, result.tensor.strides) for result in analysis.results),
            tuple(launcher.arguments.geometry_of(one) for launcher, one in passes),
            tuple(tuple(_is_in_step(load, store, plan) for load in plan.problem.inputs) for store in stores),
        )

    def resized(self, measures: Measures) -> "Call":
        """For another shape. It shares the kernels, and keeps this shape's `plan`."""
        other = object.__new__(Call)
        other.__dict__ = self.__dict__.copy()
        other.layouts, other.geometries, other.in_step = measures
        return other

    def new_result(self, place: int) -> torch.Tensor:
        sizes, strides = self.layouts[place]
        if self._index is None or self._index != current_device():
            return torch.empty_strided(sizes, strides, dtype=self.dtypes[place], device=self.device)
        new: torch.Tensor = empty_strided_cuda(sizes, strides, self.dtypes[place])  # past the dispatcher
        return new

    def launch(self, addresses: Sequence[int], inputs: Sequence[Any] = ()) -> None:
        for place, launcher in enumerate(self._launchers):
            launcher(addresses, inputs, self.geometries[place])

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        addresses = [0 if position == NO_TENSOR else inputs[position].data_ptr() for position in self._sources]
        if self._has_targets:
            return self._run_with_targets(inputs, addresses)
        outputs = [self.new_result(place) for place in range(len(self.layouts))]
        addresses += [outputs[place].data_ptr() for place in self._stored]
        self.launch(addresses, inputs)
        return outputs[: len(self._order)]  # scratch comes last

    def _run_with_targets(self, inputs: Sequence[Any], addresses: list[int]) -> list[torch.Tensor]:
        """A target is an input that is overwritten, or an amax's cell.

        An output that would overwrite what other blocks have yet to read goes through a scratch tensor. No result is
        in pieces here, so each is one operand.
        """
        targets = [None if result.overwrites is None else inputs[result.overwrites] for result in self._results]
        written = [
            self.new_result(place) if target is None or self.races(place, target.data_ptr(), addresses) else target
            for place, target in enumerate(targets)
        ]
        for result, target, tensor in zip(self._results, targets, written, strict=True):
            if result.amax_dtype and target is None:
                tensor.zero_()
            elif result.amax_dtype and target is not None and target is not tensor:
                tensor.copy_(target)
        self.launch([*addresses, *(tensor.data_ptr() for tensor in written)], inputs)
        for place, (result, target, tensor) in enumerate(zip(self._results, targets, written, strict=True)):
            if target is not None and target is not tensor:
                target.data.copy_(tensor)
                written[place] = target
            elif result.amax_dtype and target is None:
                written[place] = tensor.to(getattr(torch, result.amax_dtype))
        return [written[place] for place in self._order]

    def races(self, place: int, start: int, addresses: Sequence[int]) -> bool:
        """Whether a result, if written at `start`, could reach what the loads at `addresses` have yet to read."""
        offsets, spans, _ = self.geometries[-1]
        end = start + spans[len(addresses) + place]
        for load, base in enumerate(addresses):
            address = base + offsets[load]
            is_harmless = address == start and self.in_step[place][load]
            if address < end and start < address + spans[load] and not is_harmless:
                return True
        return False


def _is_in_step(load: Operand, store: Operand, plan: Plan) -> bool:
    reads_neighbours = store.role == "amax" or plan.params.method == "runs" or bool(load.stages)
    return not reads_neighbours and (load.strides, load.itemsize) == (store.strides, store.itemsize)
