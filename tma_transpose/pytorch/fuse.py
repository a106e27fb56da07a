"""`fuse`: a function of moves and pointwise torch ops, as one kernel."""

import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import FaultWarning, InvalidParams, KernelFault, SetupError, Unsupported
from tma_transpose.ir.analysis import Analysis
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.fusing.checkpoints import Turns
from tma_transpose.pytorch.fusing.execution import Execution, Launch, Prepared
from tma_transpose.pytorch.fusing.gradients import Differentiable, differentiable_bases
from tma_transpose.pytorch.fusing.keys import NoKernels, any_device
from tma_transpose.pytorch.fusing.nodes import Memory
from tma_transpose.pytorch.fusing.outline import Outline
from tma_transpose.pytorch.fusing.replay import replay
from tma_transpose.pytorch.fusing.steps import Reference, Step
from tma_transpose.pytorch.fusing.tracing import Trace
from tma_transpose.pytorch.fusing.translation import translate
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.runtime.shape_classes import ShapeClasses
from tma_transpose.runtime.torch_private import (
    are_hooks_allowed,
    checkpoint_of,
    function_mode_count,
    is_below_autograd,
    is_observed,
    saved_tensor_hooks,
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
        self._turns = Turns()
        self._classes = ShapeClasses(params), ShapeClasses()  # of the forward and the backward pass

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it of a module's `forward`."""
        return self.fn.__code__

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator it has taken its function's name, and is pickled by that. Its caches never travel."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Fused, (self.fn, self.params, self._strict))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_observed():
            return self.fn(*args, **kwargs)  # the outer tracer fuses it, or needs to see it
        default_device = torch.get_default_device() if function_mode_count() else None
        setting, hooks = (torch.is_grad_enabled(), are_hooks_allowed(), default_device), saved_tensor_hooks()
        root = self._roots.get(setting) or self._roots.setdefault(setting, Step())
        trace, turn = Trace(root, has_kernels, self._strict, hooks), None
        if hooks and (checkpoint := checkpoint_of(hooks)):
            turn = self._turns.next(*checkpoint)
            trace.is_eager = turn.is_eager
        try:
            leaves, structure, keys = trace.follow(self.fn, args, kwargs)
            results, refusal = ((), trace.refusal) if trace.is_eager or trace.is_stopped else self._run(trace, keys)
        finally:
            if trace.branch:
                self._remember(trace.branch)
            if turn:
                turn.is_eager = trace.is_eager and not trace.is_stopped
        if trace.is_stopped:
            leaves = [self.fn(*args, **kwargs)]
        if refusal is not None:
            self._report(refusal)
        if structure is None:
            return results[0] if keys else leaves[0]
        real = dict(zip(keys, results, strict=True))
        return tree_unflatten([real[leaf.key] if type(leaf) is Reference else leaf for leaf in leaves], structure)

    def _run(self, trace: Trace, keys: tuple[int, ...]) -> tuple[Sequence[Tensor], Exception | None]:
        """The results, and the refusal for which PyTorch has computed them, if any."""
        if trace.keeps:  # the results must share their memory and their graph with what is kept
            return trace.eagerly(keys), None
        if (found := trace.step.following.get(keys)) is None:
            found = trace.step.following[keys] = self._finish(trace, keys)
        if isinstance(found, REFUSALS):
            return trace.eagerly(keys), found
        if trace.takes_device is not has_kernels:
            return trace.eagerly(keys), None
        execution, differentiable = found
        try:
            if differentiable is None or is_below_autograd():
                return execution.run(trace.inputs), None
            with torch.enable_grad():
                return execution.views(trace.inputs, differentiable(trace.inputs)), None
        except REFUSALS as error:
            refusal = copy(error)  # without the traceback, which holds the caller's tensors
        return trace.eagerly(keys), refusal

    def _report(self, refusal: Exception) -> None:
        if isinstance(refusal, NoKernels):
            return
        if self._strict or isinstance(refusal, InvalidParams):
            raise copy(refusal)
        if (cause := str(refusal)) not in self._causes:
            self._causes.add(cause)
            kind = FaultWarning if isinstance(refusal, KernelFault) else UserWarning
            warnings.warn(f"{getattr(self.fn, '__name__', 'the function')} runs eagerly: {cause}", kind, 3)

    def _remember(self, branch: tuple[Step, Any]) -> None:
        self._branches.append(branch)
        if len(self._branches) > REMEMBERED_TRACES:
            step, key = self._branches.popleft()
            step.following.pop(key, None)

    def _finish(self, trace: Trace, keys: Sequence[int]) -> Any:
        """A refusal is returned, so that it is remembered too."""
        step, takes_device = trace.step, trace.takes_device
        prepare = _launching if takes_device is has_kernels else _only_planning
        forward, backward = (functools.partial(prepare, classes) for classes in self._classes)

        def eagerly(inputs: Sequence[Tensor]) -> dict[Memory, Tensor]:
            pairs = zip(execution.results, map(replay(step, inputs, {}).__getitem__, keys), strict=True)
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


def fuse(fn: Callable[..., Any] | None = None, params: TransposeParams | None = None, strict: bool = False) -> Any:
    """Run `fn` as one kernel, with eager's dtypes and strides. Also a decorator, with or without arguments.

    What cannot be fused runs eagerly, with one warning for each cause; `strict` raises Unsupported instead.
    The Python of `fn` runs on every call. From a call that cannot be fused it goes on eagerly, to its end.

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
    trace = Trace(Step(), any_device, hooks=saved_tensor_hooks())
    _, _, keys = trace.follow(fn, inputs, {}, only_asks=True)
    if trace.refusal is not None:
        raise copy(trace.refusal)
    if trace.keeps:
        trace.eagerly(())
    recording, kernels = trace.recording(), []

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


def _allocating(analysis: Analysis, device: torch.device) -> Launch:
    """Stands for a kernel that is not to run."""
    tensors = [result.tensor for result in analysis.results if result.is_returned]
    return lambda _: [torch.zeros((), dtype=getattr(torch, t.dtype), device=device).expand(t.sizes) for t in tensors]
