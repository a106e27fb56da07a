"""Permutes and pointwise operations at the speed of a copy, on GPUs that have TMA.

Importing it loads neither torch nor nvFuser, and patches nothing: each name loads what it needs on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tma_transpose import heuristics, validators
from tma_transpose.errors import InvalidParams, SetupError, Unsupported, ValidationError
from tma_transpose.planning.params import TransposeParams

if TYPE_CHECKING:
    from tma_transpose.codegen.axis_graph import axis_graph
    from tma_transpose.frontends.cast import cast_transpose
    from tma_transpose.frontends.explain import explain
    from tma_transpose.frontends.flag import enabled, install, uninstall
    from tma_transpose.frontends.fuse import fuse
    from tma_transpose.frontends.permute import contiguous, permute, transpose
    from tma_transpose.frontends.scheduled import schedule
    from tma_transpose.perf.tune import tune

__all__ = [
    "InvalidParams",
    "SetupError",
    "TransposeParams",
    "Unsupported",
    "ValidationError",
    "axis_graph",
    "cast_transpose",
    "contiguous",
    "enabled",
    "explain",
    "fuse",
    "heuristics",
    "install",
    "permute",
    "schedule",
    "transpose",
    "tune",
    "uninstall",
    "validators",
]

_HOMES = {
    "axis_graph": "codegen.axis_graph",
    "cast_transpose": "frontends.cast",
    "explain": "frontends.explain",
    "fuse": "frontends.fuse",
    "schedule": "frontends.scheduled",
    "tune": "perf.tune",
    **dict.fromkeys(("install", "uninstall", "enabled"), "frontends.flag"),
    **dict.fromkeys(("permute", "transpose", "contiguous"), "frontends.permute"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
