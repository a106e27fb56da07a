"""`fuse`: a function of moves and pointwise torch ops, as one kernel."""

import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import FaultWarning, InvalidParams, KernelFault, SetupError, Unsupported
from tma_transpose.ir.analysis import Analysis
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.fusing.execution import Execution, Launch, Prepared
from tma_transpose.pytorch.fusing.gradients import Differentiable, differentiable_bases
from tma_transpose.pytorch.fusing.nodes import Memory
from tma_transpose.pytorch.fusing.outline import Outline
from tma_transpose.pytorch.fusing.steps import Reference, Step
from tma_transpose.pytorch.fusing.tracing import NoKernels, Rejected, Trace
from tma_transpose.pytorch.fusing.translation import translate
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.runtime.shape_classes import ShapeClasses
from tma_transpose.runtime.torch_private import (
    are_hooks_allowed,
    function_modes,
    is_below_autograd,
    is_observed,
    tree_unflatten,
)

REMEMBERED_TRACES = 256
REFUSALS = (Unsupported, SetupError, KernelFault)


class Fused:
    def __init__(self, fn: Callable[..., Any], params: TransposeParams | None, strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.params, self._strict = fn, params, strict
        self._roots: dict[Any, Step] = {}
        self._branches: deque[tuple[Step, Any]] = deque()
        self._causes: set[str] = set()
        self._classes = ShapeClasses(params), ShapeClasses()  # of the forward and the backward pass

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator it has taken its function's name, and is pickled by that. Its caches never travel."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Fused, (self.fn, self.params, self._strict))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_observed():
            return self.fn(*args, **kwargs)  # the outer tracer fuses it, or needs to see it
        refusal: Exception | None
        try:
            return self._run(args, kwargs, has_kernels)
        except NoKernels:
            refusal = None
        except REFUSALS as error:
            if (self._strict or isinstance(error, InvalidParams)) and not isinstance(error, Rejected):
                raise
            refusal = copy(error)  # without the traceback, which holds the caller's tensors
        if refusal is None and self._strict:
            refusal = self._verdict_of_a_gpu(args, kwargs)
        result = self.fn(*args, **kwargs)
        if refusal is not None and self._strict:
            raise copy(refusal)
        if refusal is not None and (cause := str(refusal)) not in self._causes:
            self._causes.add(cause)
            kind = FaultWarning if isinstance(refusal, KernelFault) else UserWarning
            warnings.warn(f"{getattr(self.fn, '__name__', 'the function')} runs eagerly: {cause}", kind, 2)
        return result

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any], takes_device: Callable[[torch.device], bool]) -> Any:
        default_device = torch.get_default_device() if function_modes() else None
        setting = takes_device, torch.is_grad_enabled(), are_hooks_allowed(), default_device
        trace = Trace(self._roots.get(setting) or self._roots.setdefault(setting, Step()), takes_device)
        try:
            leaves, structure, keys = trace.follow(self.fn, args, kwargs)
        finally:
            if trace.branch:
                self._remember(trace.branch)
        if (found := trace.step.following.get(keys)) is None:
            found = trace.step.following[keys] = self._finish(trace, keys, takes_device)
        if isinstance(found, REFUSALS):
            raise copy(found)
        if takes_device is not has_kernels:
            return None
        execution, differentiable = found
        if differentiable is None or is_below_autograd():
            results = execution.run(trace.inputs)
        else:
            with torch.enable_grad():
                results = execution.views(trace.inputs, differentiable(trace.inputs))
        if structure is None:
            return results[0] if keys else leaves[0]
        real = dict(zip(keys, results, strict=True))
        return tree_unflatten([real[leaf.key] if type(leaf) is Reference else leaf for leaf in leaves], structure)

    def _remember(self, branch: tuple[Step, Any]) -> None:
        self._branches.append(branch)
        if len(self._branches) > REMEMBERED_TRACES:
            step, key = self._branches.popleft()
            step.following.pop(key, None)

    def _finish(self, trace: Trace, keys: Sequence[int], takes_device: Callable[[torch.device], bool]) -> Any:
        """A refusal is returned, so that it is remembered too."""
        prepare = _launching if takes_device is has_kernels else _only_planning
        forward, backward = (functools.partial(prepare, classes) for classes in self._classes)
        step = trace.step

        def eagerly(inputs: Sequence[Tensor]) -> dict[Memory, Tensor]:
            pairs = zip(execution.results, step.eagerly(keys, inputs), strict=True)
            return {memory: result for (memory, _), result in pairs if memory in bases and result.requires_grad}

        try:
            recording = trace.recording()
            results = [recording.value(Reference(key)) for key in keys]
            execution, bases = Execution(results, forward, recording.amaxes), differentiable_bases(results)
            gradients = (
                Differentiable(execution, bases, recording.inputs, eagerly, takes_device, backward) if bases else None
            )
        except REFUSALS as refusal:
            return copy(refusal)
        return execution, gradients

    def _verdict_of_a_gpu(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Exception | None:
        """So that `strict` means on a laptop what it will on the cluster. Most refusals are raised from here."""
        try:
            self._run(args, kwargs, _any_device)
        except NoKernels:
            return None
        except Rejected as refusal:
            return copy(refusal)
        return None


def fuse(fn: Callable[..., Any] | None = None, params: TransposeParams | None = None, strict: bool = False) -> Any:
    """Run `fn` as one kernel, with eager's dtypes and strides. Also a decorator, with or without arguments.

    What cannot be fused runs eagerly, with one warning for each cause; `strict` raises Unsupported instead.
    `fn` is traced on every call, and then called again if it cannot be fused, so its side effects may happen twice.

    >>> @tt.fuse(strict=True)
    ... def activated(x, bias):
    ...     return (x + bias).relu().T.contiguous()
    >>> activated(torch.randn(64, 128, device="cuda"), torch.randn(128, device="cuda")).shape
    torch.Size([128, 64])
    """
    if fn is None:
        return functools.partial(fuse, params=params, strict=strict)
    return Fused(fn, params, strict)


def analyze_function(fn: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Analysis, list[Any]]:
    """The analysis of its largest kernel, and that kernel's arguments. The tensors may be on any device."""
    trace = Trace(Step(), _any_device)
    (_, _, keys), recording, kernels = trace.follow(fn, inputs, {}), trace.recording(), []

    def noting(outline: Outline) -> Prepared:
        analysis = translate(outline.numbers, outline.forms)

        def launch(arguments: Sequence[Any]) -> Sequence[Tensor]:
            kernels.append((analysis, list(arguments)))
            return _allocating(analysis, outline.device)(arguments)

        return launch, analysis.arguments

    with torch.no_grad():
        Execution([recording.value(Reference(key)) for key in keys], noting, recording.amaxes)(trace.inputs)
    if not kernels:
        raise Unsupported("its results are views of its inputs, or constants, and need no kernel")
    return max(kernels, key=lambda kernel: kernel[0].problem.moved_bytes)


def _launching(classes: ShapeClasses, outline: Outline) -> Prepared:
    if not has_kernels(outline.device):
        raise NoKernels(f"a result is on {outline.device}, which has no TMA kernels")
    call = classes.call_for(outline.device, translate, [outline.numbers], outline.forms)
    return call, call.arguments


def _only_planning(classes: ShapeClasses, outline: Outline) -> Prepared:
    analysis = translate(outline.numbers, outline.forms)
    make_plan(analysis.problem, H100, classes.params)
    return _allocating(analysis, outline.device), analysis.arguments


def _any_device(device: torch.device) -> bool:
    return True


def _allocating(analysis: Analysis, device: torch.device) -> Launch:
    """Stands for a kernel that is not to run."""
    tensors = [result.tensor for result in analysis.results if result.is_returned]
    return lambda _: [torch.zeros((), dtype=getattr(torch, t.dtype), device=device).expand(t.sizes) for t in tensors]
