"""`fuse`: a function of moves and pointwise torch ops, as one kernel."""

import functools
import sys
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import FaultWarning, InvalidParams, KernelFault, SetupError, Unsupported
from tma_transpose.ir.analysis import Analysis
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.fusing.execution import Execution, Launch, Prepare
from tma_transpose.pytorch.fusing.gradients import Differentiable, differentiable_bases
from tma_transpose.pytorch.fusing.nodes import Memory
from tma_transpose.pytorch.fusing.tracing import Handle, NoKernels, Reference, Rejected, Step, Trace
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.torch_private import function_modes, is_observed, tree_flatten, tree_unflatten

REMEMBERED_ANALYSES = 256  # and as many traces
REFUSALS = (Unsupported, SetupError, KernelFault)


class Fused:
    def __init__(self, fn: Callable[..., Any], params: TransposeParams | None, strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.params, self._strict = fn, params, strict
        self._roots: dict[Any, Step] = {}
        self._branches: deque[tuple[Step, Any]] = deque()
        self._causes: set[str] = set()
        self._calls = functools.lru_cache(REMEMBERED_ANALYSES)(self._plan_call)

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
        try:
            return self._run(args, kwargs, has_kernels)
        except NoKernels:
            refusal = self._verdict_of_a_gpu(args, kwargs) if self._strict else None
        except REFUSALS as error:
            refusal = error
        is_final = self._strict or isinstance(refusal, InvalidParams)
        if refusal is not None and is_final and not isinstance(refusal, Rejected):
            raise refusal
        result = self.fn(*args, **kwargs)
        if refusal is not None and is_final:
            raise refusal
        if refusal is not None and (cause := str(refusal)) not in self._causes:
            self._causes.add(cause)
            kind = FaultWarning if isinstance(refusal, KernelFault) else UserWarning
            warnings.warn(f"{getattr(self.fn, '__name__', 'the function')} runs eagerly: {cause}", kind, 2)
        return result

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any], takes_device: Callable[[torch.device], bool]) -> Any:
        trace, leaves, structure, keys = self._trace(args, kwargs, takes_device)
        if (found := trace.step.following.get(keys)) is None:
            found = trace.step.following[keys] = self._finish(trace, keys, takes_device)
        if isinstance(found, REFUSALS):
            raise type(found)(*found.args)
        if takes_device is not has_kernels:
            return None
        execution, differentiable = found
        if differentiable is None:
            results = execution.views(trace.inputs, execution(trace.inputs))
        else:
            with torch.enable_grad():
                results = execution.views(trace.inputs, differentiable(trace.inputs))
        real = dict(zip(keys, results, strict=True))
        leaves = [real[trace.key(leaf)] if type(leaf) is Handle else leaf for leaf in leaves]
        return leaves[0] if structure is None else tree_unflatten(leaves, structure)

    def _trace(
        self, args: Sequence[Any], kwargs: dict[str, Any], takes_device: Callable[[torch.device], bool]
    ) -> tuple[Trace, list[Any], Any, tuple[int, ...]]:
        setting = takes_device, torch.is_grad_enabled(), torch.get_default_device() if function_modes() else None
        with Trace(self._roots.get(setting) or self._roots.setdefault(setting, Step()), takes_device) as trace:
            try:
                result = self.fn(*args, **kwargs)
            finally:
                if trace.branch:
                    self._remember(trace.branch)
        leaves, structure = ([result], None) if isinstance(result, Tensor) else tree_flatten(result)
        return trace, leaves, structure, _result_keys(trace, leaves)

    def _remember(self, branch: tuple[Step, Any]) -> None:
        self._branches.append(branch)
        if len(self._branches) > REMEMBERED_ANALYSES:
            step, key = self._branches.popleft()
            step.following.pop(key, None)

    def _finish(self, trace: Trace, keys: Sequence[int], takes_device: Callable[[torch.device], bool]) -> Any:
        """A refusal is returned, so that it is remembered too."""
        runs = takes_device is has_kernels
        forward, backward = (self._preparing(params, runs) for params in (self.params, None))
        step = trace.step

        def eagerly(inputs: Sequence[Tensor]) -> dict[Memory, Tensor]:
            pairs = zip(execution.results, step.eagerly(keys, inputs), strict=True)
            return {memory: result for (memory, _), result in pairs if memory in bases and result.requires_grad}

        try:
            recording = trace.recording()
            results = [recording.value(Reference(key)) for key in keys]
            execution, bases = Execution(results, forward, recording.amaxes), differentiable_bases(results)
            with torch.inference_mode(False):
                gradients = (
                    Differentiable(execution, bases, recording.inputs, eagerly, takes_device, backward)
                    if bases
                    else None
                )
        except REFUSALS as refusal:
            return type(refusal)(*refusal.args)
        return execution, gradients

    def _verdict_of_a_gpu(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Exception | None:
        """So that `strict` means on a laptop what it will on the cluster."""
        try:
            self._run(args, kwargs, _any_device)
        except NoKernels:
            return None
        except REFUSALS as refusal:
            return refusal
        return None

    def _preparing(self, params: TransposeParams | None, runs: bool) -> Prepare:
        def planned(analysis: Analysis, device: torch.device) -> Launch:
            make_plan(analysis.problem, H100, params)
            return _allocating(analysis, device)

        return functools.partial(self._calls, params) if runs else planned

    def _plan_call(self, params: TransposeParams | None, analysis: Analysis, device: torch.device) -> Call:
        if not has_kernels(device):
            raise NoKernels(f"a result is on {device}, which has no TMA kernels")
        return Call(analysis, device, params)


def fuse(fn: Callable[..., Any] | None = None, params: TransposeParams | None = None, strict: bool = False) -> Any:
    """Run `fn` as one kernel, with eager's dtypes and strides. Also a decorator, with or without arguments.

    What cannot be fused runs eagerly, with one warning for each cause; `strict` raises Unsupported instead.
    `fn` must have no side effects: it is traced on every call, and then called again if it cannot be fused.
    """
    if fn is None:
        return functools.partial(fuse, params=params, strict=strict)
    return Fused(fn, params, strict)


def analyze_function(fn: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Analysis, list[Any]]:
    """The analysis of its largest kernel, and that kernel's arguments. The tensors may be on any device."""
    with Trace(Step(), _any_device) as trace:
        result = fn(*inputs)
    keys, recording, kernels = _result_keys(trace, tree_flatten(result)[0]), trace.recording(), []

    def noting(analysis: Analysis, device: torch.device) -> Launch:
        def launch(arguments: Sequence[Any]) -> Sequence[Tensor]:
            kernels.append((analysis, list(arguments)))
            return _allocating(analysis, device)(arguments)

        return launch

    with torch.no_grad():
        Execution([recording.value(Reference(key)) for key in keys], noting, recording.amaxes)(trace.inputs)
    if not kernels:
        raise Unsupported("its results are views of its inputs, or constants, and need no kernel")
    return max(kernels, key=lambda kernel: kernel[0].problem.moved_bytes)


def _any_device(device: torch.device) -> bool:
    return True


def _allocating(analysis: Analysis, device: torch.device) -> Launch:
    """Stands for a kernel that is not to run."""
    tensors = [result.tensor for result in analysis.results if result.is_returned]
    return lambda _: [torch.zeros((), dtype=getattr(torch, t.dtype), device=device).expand(t.sizes) for t in tensors]


def _result_keys(trace: Trace, leaves: list[Any]) -> tuple[int, ...]:
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise Unsupported(f"it returns a {type(leaf).__name__}; return tensors, or tuples, lists or dicts of them")
    return tuple(dict.fromkeys(trace.key(leaf) for leaf in leaves if type(leaf) is Handle))
