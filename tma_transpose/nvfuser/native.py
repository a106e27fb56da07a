"""Importing this module loads nvFuser with the patches, building them first if need be.

`nv` is nvfuser_direct, and `ir` holds the bindings that it lacks.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import threading
from collections.abc import Iterator
from typing import Any

from tma_transpose.nvfuser.build import built_patches
from tma_transpose.nvfuser.environment import adopt_option
from tma_transpose.nvfuser.stack import find_stack

# nvFuser's IR objects come from a native module with no type information.
Fusion = Any
Val = Any
TensorView = Any


def _load() -> tuple[Any, Any]:
    stack = find_stack()
    adopt_option()
    with built_patches(stack) as folder:
        import torch

        if stack.needs_abi_patch:
            ctypes.CDLL(str(folder / "torch_abi.so"), ctypes.RTLD_GLOBAL)
        if not torch.cuda.device_count():  # unlike `is_available`, it leaves a forked child able to use CUDA
            ctypes.CDLL(str(folder / "offline_device.so"), ctypes.RTLD_GLOBAL)
        frontend = importlib.import_module("nvfuser_direct")
        spec = importlib.util.spec_from_file_location("nvfuser_bindings", folder / "bindings.so")
        assert spec is not None and spec.loader is not None
        bindings = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(bindings)
    return frontend, bindings


nv, ir = _load()

NVFUSER_DTYPES = {
    "bool": nv.DataType.Bool,
    "int32": nv.DataType.Int32,
    "int64": nv.DataType.Int,
    "uint64": nv.DataType.UInt64,
    "float8_e4m3fn": nv.DataType.Float8_e4m3fn,
    "float8_e5m2": nv.DataType.Float8_e5m2,
    "float8_e8m0fnu": nv.DataType.Float8_e8m0fnu,
    "float16": nv.DataType.Half,
    "bfloat16": nv.DataType.BFloat16,
    "float32": nv.DataType.Float,
    "float64": nv.DataType.Double,
    "complex64": nv.DataType.ComplexFloat,
    "complex128": nv.DataType.ComplexDouble,
}

_ir_lock = threading.RLock()


@contextlib.contextmanager
def working_on(fusion: Fusion) -> Iterator[None]:
    """Make `fusion` the one that new IR nodes join, in one thread at a time."""
    with _ir_lock:
        guard = nv.FusionGuard(fusion)
        try:
            yield
        finally:
            del guard
