"""Permutes, pointwise operations and fp8 quantization at the speed of a copy, on GPUs that have TMA.

Importing it loads neither torch nor nvFuser, and patches nothing: each name loads what it needs on first use.
The examples in the docstrings follow `import torch, tma_transpose as tt`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tma_transpose import heuristics, validators
from tma_transpose.errors import FaultWarning, InvalidParams, KernelFault, SetupError, Unsupported, ValidationError
from tma_transpose.planning.params import TransposeParams

if TYPE_CHECKING:
    from tma_transpose import fp8
    from tma_transpose.explanation import explain
    from tma_transpose.nvfuser.api import axis_graph, enabled, install, schedule, uninstall
    from tma_transpose.pytorch.ahead import compile_ahead
    from tma_transpose.pytorch.cast import cast_transpose
    from tma_transpose.pytorch.dequantize import dequantize
    from tma_transpose.pytorch.fuse import fuse
    from tma_transpose.pytorch.permute import contiguous, permute, transpose
    from tma_transpose.pytorch.quantize import Quantized, quantize
    from tma_transpose.tuning import tune

__all__ = [
    "FaultWarning",
    "InvalidParams",
    "KernelFault",
    "Quantized",
    "SetupError",
    "TransposeParams",
    "Unsupported",
    "ValidationError",
    "axis_graph",
    "cast_transpose",
    "compile_ahead",
    "contiguous",
    "dequantize",
    "enabled",
    "explain",
    "fp8",
    "fuse",
    "heuristics",
    "install",
    "permute",
    "quantize",
    "schedule",
    "transpose",
    "tune",
    "uninstall",
    "validators",
]

_HOMES = {
    "cast_transpose": "pytorch.cast",
    "compile_ahead": "pytorch.ahead",
    "dequantize": "pytorch.dequantize",
    "explain": "explanation",
    "fuse": "pytorch.fuse",
    "tune": "tuning",
    **dict.fromkeys(("install", "uninstall", "enabled", "schedule", "axis_graph"), "nvfuser.api"),
    **dict.fromkeys(("permute", "transpose", "contiguous"), "pytorch.permute"),
    **dict.fromkeys(("quantize", "Quantized"), "pytorch.quantize"),
}


def __getattr__(name: str) -> Any:
    if name == "fp8":
        return importlib.import_module(f"{__name__}.fp8")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
