"""Runs an analysis on tensors: plans and compiles once, then allocates and launches on each call."""

from collections.abc import Sequence
from typing import Any

import torch

from tma_transpose.ir.analysis import Analysis
from tma_transpose.ir.problem import NO_TENSOR
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.planner import make_plan
from tma_transpose.planning.params import TransposeParams
from tma_transpose.runtime import launch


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
        self.launcher = launch.launcher_of(self.plan, device, renderer)
        self.device = device
        self._results = analysis.results
        self.layouts = [(r.tensor.sizes, r.tensor.strides, getattr(torch, r.tensor.dtype)) for r in self._results]
        self._sources = [operand.position for operand in self.plan.problem.inputs]
        self._is_in_place = any(result.overwrites is not None for result in self._results)
        self._returned = sum(result.is_returned for result in self._results)  # scratch comes last

    def __call__(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        addresses = [0 if position == NO_TENSOR else inputs[position].data_ptr() for position in self._sources]
        if self._is_in_place:
            return self._run_in_place(inputs, addresses)
        outputs = []
        for sizes, strides, dtype in self.layouts:
            outputs.append(output := torch.empty_strided(sizes, strides, dtype=dtype, device=self.device))
            addresses.append(output.data_ptr())
        self.launcher(addresses, inputs)
        return outputs[: self._returned]

    def _run_in_place(self, inputs: Sequence[Any], addresses: list[int]) -> list[torch.Tensor]:
        """An output that would overwrite what other blocks have yet to read goes through a scratch tensor."""
        targets = [None if result.overwrites is None else inputs[result.overwrites] for result in self._results]
        written = [
            torch.empty_strided(sizes, strides, dtype=dtype, device=self.device)
            if target is None or self._races(place, target.data_ptr(), addresses)
            else target
            for place, (target, (sizes, strides, dtype)) in enumerate(zip(targets, self.layouts, strict=True))
        ]
        for store, target, tensor in zip(self.plan.problem.outputs, targets, written, strict=True):
            if store.role == "amax" and target is not None and target is not tensor:
                tensor.copy_(target)
        self.launcher([*addresses, *(tensor.data_ptr() for tensor in written)], inputs)
        outputs = []
        for result, target, tensor in zip(self._results, targets, written, strict=True):
            if target is not None and target is not tensor:
                target.data.copy_(tensor)
            if result.is_returned:
                outputs.append(tensor if target is None else target)
        return outputs

    def _races(self, place: int, start: int, addresses: list[int]) -> bool:
        problem = self.plan.problem
        store = problem.outputs[place]
        end = start + problem.span_of(store) * store.itemsize
        reads_neighbours = store.role == "amax" or self.plan.params.method == "runs"
        return any(
            (address := base + load.offset) < end
            and start < address + problem.span_of(load) * load.itemsize
            and (reads_neighbours or (address, load.strides, load.itemsize) != (start, store.strides, store.itemsize))
            for load, base in zip(problem.inputs, addresses, strict=True)
        )
