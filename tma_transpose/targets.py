"""`explain` and `tune` take a FusionDefinition or a function alike."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tma_transpose.ir.analysis import Analysis
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.pytorch.fuse import Fused, analyze_function


def analyze_target(target: Any, inputs: Sequence[Any]) -> tuple[Analysis, list[Any]]:
    """The analysis, and the arguments of its kernel."""
    if isinstance(inputs, Tensor):
        raise TypeError("inputs must be a list or a tuple of the arguments, not one tensor")
    if callable(target):
        return analyze_function(target.fn if isinstance(target, Fused) else target, inputs)
    if not hasattr(target, "fusion"):
        raise TypeError(f"expected a FusionDefinition or a function, and got a {type(target).__name__}")
    from tma_transpose.nvfuser.scheduled import ScheduledFusion  # loads nvFuser

    return ScheduledFusion(target).analyze(inputs)


def renderer_of(target: Any) -> Renderer:
    return OWN_RENDERER if callable(target) else flag_renderer()


def flag_renderer() -> Renderer:
    from tma_transpose.nvfuser.renderer import FLAG_RENDERER  # loads nvFuser

    return FLAG_RENDERER
