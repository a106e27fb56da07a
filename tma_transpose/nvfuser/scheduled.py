"""`schedule`: a FusionDefinition on our kernel, for whatever inputs it is called with."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache
from numbers import Number
from typing import Any

import torch

from tma_transpose.errors import InputMismatch, KernelFault, Unsupported
from tma_transpose.heuristics.declining import refuse_if_stock_is_faster
from tma_transpose.ir.analysis import Analysis
from tma_transpose.nvfuser.fusion_analysis import analyze_fusion
from tma_transpose.nvfuser.graph import FusionGraph, read_graph
from tma_transpose.nvfuser.inputs import Argument
from tma_transpose.nvfuser.renderer import FLAG_RENDERER
from tma_transpose.planning.gpu import H100
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.shape_classes import ShapeClasses
from tma_transpose.runtime.signature import PLAIN_TYPES, info_of, is_lazy, require_memory, require_plain, signature

REMEMBERED_SHAPES = 256


class ScheduledFusion:
    """Call it with the fusion's inputs. Other shapes than the first get the same parameters."""

    plan: Plan  # for the inputs that `schedule` was given

    def __init__(self, definition: Any, params: TransposeParams | None = None, declines: bool = False) -> None:
        """With `declines` it refuses what stock nvFuser does faster."""
        if getattr(definition, "fusion", None) is None:
            raise Unsupported("it is not a finished FusionDefinition")
        self._graph: FusionGraph = read_graph(definition.fusion)
        self._classes, self._declines = ShapeClasses(params), declines
        self._shape_scalars = self._graph.shape_scalars
        self._calls = lru_cache(REMEMBERED_SHAPES)(self._plan_call)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        call, arguments = self.prepare(inputs)
        return call(arguments)

    def prepare(self, inputs: Iterable[Any], options: tuple[str, ...] = ()) -> tuple[Call, list[Any]]:
        """The call for these inputs, and what to pass it. Nothing has run yet."""
        arguments, key = self._read(inputs)
        call = self._calls(key, options)
        if isinstance(call, Exception):
            raise copy(call)
        return call, arguments

    def analyze(self, inputs: Iterable[Any]) -> tuple[Analysis, list[Any]]:
        arguments, key = self._read(inputs)
        return self._analysis_of(key), arguments

    def _read(self, inputs: Iterable[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        arguments: list[Any] = []
        key: list[Any] = []
        for item in inputs:
            if type(item) in PLAIN_TYPES and item.layout is torch.strided and not item.is_nested:
                arguments.append(self._resolved(item, len(key)) if is_lazy(item) else item)
                key.append(signature(arguments[-1]))
                continue
            if isinstance(item, torch.Tensor):
                require_plain(item)
            for number in item if isinstance(item, list | tuple) else [item]:  # a vector of sizes comes as a list
                if not isinstance(number, Number):
                    raise InputMismatch(f"input {len(key)} is a {type(number).__name__}, not a tensor or a number")
                arguments.append(number)
                key.append([type(number), number][len(key) in self._shape_scalars])
        return arguments, tuple(key)

    def _resolved(self, tensor: torch.Tensor, position: int) -> torch.Tensor:
        if any(output.overwrites == position for output in self._graph.outputs):
            raise InputMismatch(f"input {position} is overwritten, and is a lazily negated or conjugated view")
        return tensor.clone()

    def _plan_call(self, key: tuple[Any, ...], options: tuple[str, ...]) -> Call | Exception:
        """A refusal is returned, so that it is remembered too."""
        renderer, device = replace(FLAG_RENDERER, options=options), self._device(key)
        tensors = [item if isinstance(item, tuple) else None for item in key]
        scalars = tuple(None if isinstance(item, tuple) else item for item in key)
        for tensor in filter(None, tensors):
            require_memory(tensor)
        try:
            if self._graph.is_dynamic:  # nvFuser lays out its outputs anew for each shape, and takes no symbols
                return Call(self._analyze(*tensors, scalars), device, self._classes.params, renderer)
            return self._classes.call_for(device, self._analyze, tensors, scalars, renderer=renderer)
        except (Unsupported, KernelFault) as refusal:
            return copy(refusal)  # without the traceback, which holds the caller's tensors

    def _analyze(self, *parts: Any) -> Analysis:
        *tensors, scalars = parts
        return self._analysis_of([x or scalar for x, scalar in zip(tensors, scalars, strict=True)])

    def _analysis_of(self, key: Sequence[Any]) -> Analysis:
        analysis = analyze_fusion(self._graph, _described(key))
        if self._declines:
            refuse_if_stock_is_faster(analysis.problem, H100)
        return analysis

    def _device(self, key: tuple[Any, ...]) -> torch.device:
        """Inputs of the wrong number or kind are left to the analysis."""
        pairs = zip(self._graph.inputs, key, strict=False)
        tensors = [(declared.is_cpu, item[3]) for declared, item in pairs if isinstance(item, tuple)]
        devices = {device for is_cpu, device in tensors if not is_cpu}
        if len(devices) > 1:
            raise InputMismatch(f"its tensors are on several devices: {', '.join(sorted(map(str, devices)))}")
        if any(is_cpu and device.type != "cpu" for is_cpu, device in tensors):
            raise InputMismatch("an input is declared as a CPU scalar, and is not on the CPU")
        return torch.device(devices.pop() if devices else "cpu")


def schedule(fd: Any, inputs: Sequence[Any], params: TransposeParams | None = None) -> ScheduledFusion:
    kernel = ScheduledFusion(fd, params)
    kernel.plan = kernel.prepare(inputs)[0].plan
    return kernel


def _described(key: Sequence[Any]) -> list[Argument]:
    """A scalar that no size depends on is known only by its type, so any value of that type stands in."""
    return [info_of(item) if isinstance(item, tuple) else item(1) if isinstance(item, type) else item for item in key]
