"""`explain` and `tune` take a FusionDefinition or a function alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tma_transpose.errors import Unsupported
from tma_transpose.ir.analysis import Analysis
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch.fuse import Fused
from tma_transpose.pytorch.trial_calls import check_inputs, keeping_statistics

Analyzed = tuple[Analysis, Sequence[Any]]  # with its arguments


@dataclass(frozen=True)
class Survey:
    """What one call of a target does. `slower` are kernels that only `strict` would launch."""

    kernels: Sequence[Analyzed]
    left_to_pytorch: Sequence[str] = ()
    slower: Sequence[Analyzed] = ()

    @property
    def largest(self) -> Analyzed:
        if not (self.kernels or self.slower):
            raise Unsupported(
                next(iter(self.left_to_pytorch), "its results are views or constants, and need no kernel")
            )
        return max(self.kernels or self.slower, key=lambda kernel: kernel[0].problem.moved_bytes)


def survey(
    target: Any,
    inputs: Sequence[Any],
    check: Callable[[Analysis], object] = lambda _: None,
    params: TransposeParams | None = None,
) -> Survey:
    """`check` may refuse a kernel of a function, which is then divided, or left to PyTorch.

    With `params`, as in a call, nothing is divided or declined for its speed.
    """
    check_inputs(inputs)
    if callable(target):
        from tma_transpose.pytorch.fusing.inspecting import inspect_function  # loads Dynamo

        fn, is_strict = (target.fn, target.strict) if isinstance(target, Fused) else (target, False)
        with keeping_statistics(fn):
            found = inspect_function(fn, inputs, params or getattr(target, "params", None), is_strict, check)
        kernels, slower = ([(k.analysis, k.given) for k in dry] for dry in (found.kernels, found.slower))
        return Survey(kernels, list(dict.fromkeys(map(str, found.refusals))), slower)
    if not hasattr(target, "fusion"):
        raise TypeError(f"expected a FusionDefinition or a function, and got a {type(target).__name__}")
    from tma_transpose.nvfuser.scheduled import ScheduledFusion  # loads nvFuser

    return Survey([ScheduledFusion(target, declines=not params).analyze(inputs)])


def analyze_target(target: Any, inputs: Sequence[Any]) -> Analyzed:
    """Its largest kernel, as it is where parameters are given."""
    return survey(target, inputs, params=TransposeParams()).largest


def renderer_of(target: Any) -> Renderer:
    return OWN_RENDERER if callable(target) else flag_renderer()


def flag_renderer() -> Renderer:
    from tma_transpose.nvfuser.renderer import FLAG_RENDERER  # loads nvFuser

    return FLAG_RENDERER
