"""`fuse`: a function of permutes, reshapes, slices and pointwise torch ops, as one kernel."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tma_transpose.errors import FaultWarning, InvalidParams, KernelFault, SetupError, Unsupported
from tma_transpose.ir.analysis import Analysis
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.nodes import root_of
from tma_transpose.pytorch.portable import has_kernels
from tma_transpose.pytorch.tracing import Memo, NoKernels, Trace
from tma_transpose.pytorch.translation import Translation
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.torch_private import is_observed, tree_flatten, tree_unflatten

REMEMBERED_TORCH_CALLS = 2048
REMEMBERED_ANALYSES = 256
REFUSALS = (Unsupported, SetupError, KernelFault)


@dataclass(frozen=True)
class Outcome:
    """Where a call's results come from. Each is a view of a traced input, or of what the kernel writes."""

    translation: Translation | None  # None when nothing is computed
    sources: list[tuple[bool, int, Tensor | None]]  # is an input; which; the fake view to take of it, if any

    def analyze(self) -> Analysis:
        if self.translation is None:
            raise Unsupported("its results are views of its inputs, and need no kernel")
        return self.translation.analysis

    def arguments(self, inputs: Sequence[Tensor]) -> list[Any]:
        assert self.translation is not None
        return [
            _viewed(inputs[item[0]], *item[1:]) if isinstance(item, tuple) else item
            for item in self.translation.arguments
        ]


def _viewed(base: Tensor, view: Tensor | None = None) -> Tensor:
    if view is None:
        return base
    return base.as_strided(view.shape, view.stride(), base.storage_offset() + view.storage_offset())


class Fused:
    def __init__(self, fn: Callable[..., Any], params: TransposeParams | None, strict: bool) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self.params, self._strict = fn, params, strict
        self._local = threading.local()  # a memo for each thread, since a fake mode has state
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
            return self._run(args, kwargs)
        except NoKernels:
            pass
        except REFUSALS as refusal:
            if self._strict or isinstance(refusal, InvalidParams):
                raise
            if (cause := str(refusal)) not in self._causes:
                self._causes.add(cause)
                kind = FaultWarning if isinstance(refusal, KernelFault) else UserWarning
                warnings.warn(f"{getattr(self.fn, '__name__', 'the function')} runs eagerly: {cause}", kind, 2)
        return self.fn(*args, **kwargs)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        memo = getattr(self._local, "memo", None)
        if memo is None or len(memo.results) > REMEMBERED_TORCH_CALLS:
            memo = self._local.memo = Memo()
        with Trace(memo, has_kernels) as trace:
            result = self.fn(*args, **kwargs)
        leaves, structure = ([result], None) if isinstance(result, Tensor) else tree_flatten(result)
        fakes = _traced_results(memo, leaves)
        if trace.has_gradients and any(root_of(memo.nodes, fake).name != "quantize" for fake in fakes):
            raise Unsupported("an input requires a gradient, which a fused kernel does not record")
        if (key := ("results", *map(id, fakes), *((id(cell), id(x)) for cell, x in trace.amaxes))) not in memo.results:
            outcome = find_outcome(memo, fakes, trace.amaxes)
            found = outcome.translation
            memo.results[key] = outcome, found and self._calls(found.analysis, found.device)
        outcome, call = memo.results[key]
        if isinstance(call, REFUSALS):
            raise type(call)(*call.args)
        outputs = call(outcome.arguments(trace.inputs)) if call else []
        real = {}
        for fake, (is_input, place, view) in zip(fakes, outcome.sources, strict=True):
            real[id(fake)] = _viewed((trace.inputs if is_input else outputs)[place], view)
        leaves = [real.get(id(leaf), leaf) for leaf in leaves]
        return leaves[0] if structure is None else tree_unflatten(leaves, structure)

    def _plan_call(self, analysis: Analysis, device: torch.device) -> Call | Exception:
        """A refusal is returned, so that it is remembered too."""
        try:
            return Call(analysis, device, self.params)
        except REFUSALS as refusal:
            return type(refusal)(*refusal.args)


def fuse(fn: Callable[..., Any] | None = None, params: TransposeParams | None = None, strict: bool = False) -> Any:
    """Run `fn` as one kernel, with eager's dtypes and strides. Also a decorator, with or without arguments.

    What cannot be fused runs eagerly, with one warning for each cause; `strict` raises Unsupported instead.
    `fn` must have no side effects: it is traced on every call, and then called again if it cannot be fused.
    """
    if fn is None:
        return functools.partial(fuse, params=params, strict=strict)
    return Fused(fn, params, strict)


def analyze_function(fn: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Analysis, list[Any]]:
    """The analysis, and the arguments of its kernel. The tensors may be on any device."""
    memo = Memo()
    with torch.no_grad(), Trace(memo, lambda device: True) as trace:
        result = fn(*inputs)
    outcome = find_outcome(memo, _traced_results(memo, tree_flatten(result)[0]), trace.amaxes)
    return outcome.analyze(), outcome.arguments(trace.inputs)


def find_outcome(memo: Memo, fakes: list[Tensor], amaxes: Sequence[tuple[Tensor, Tensor]]) -> Outcome:
    """Results that share memory in eager mode share it here too."""
    roots = [root_of(memo.nodes, fake) for fake in fakes]
    in_order = sorted((root for root in roots if root.op is not None), key=lambda root: root.name == "quantize")
    computed = {id(tensor): tensor for root in in_order for tensor in root.results}
    if amaxes and not computed:
        raise Unsupported("it takes an amax, and returns nothing that it computes")
    sources = [
        (
            root.op is None,
            list(computed).index(id(root.tensor)) if root.op else root.position,
            None if root.tensor is fake else fake,
        )
        for fake, root in zip(fakes, roots, strict=True)
    ]
    return Outcome(Translation(memo.nodes, list(computed.values()), amaxes) if computed else None, sources)


def _traced_results(memo: Memo, leaves: list[Any]) -> list[Tensor]:
    for leaf in leaves:
        if not isinstance(leaf, Tensor | int | float | str | None):
            raise Unsupported(f"it returns a {type(leaf).__name__}; return tensors, or tuples, lists or dicts of them")
    return [leaf for leaf in leaves if id(leaf) in memo.nodes]
