"""The CUDA driver. It is called through ctypes, which takes arguments that were converted once, ahead of the call."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from tma_transpose.errors import CudaError, SetupError
from tma_transpose.planning.tensor_map import TensorMap

# TMA only moves bits, so one CUtensorMapDataType serves each size: UINT8, UINT16, UINT32 and UINT64.
MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
MAX_DYNAMIC_SHARED_SIZE = 8  # a CUfunction_attribute
# The CUresults of a module that the driver cannot use: an invalid image or source, none for the card, or PTX that
# it cannot or may not compile.
UNUSABLE_MODULE = (200, 209, 218, 221, 222, 223, 300)


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def instant(function: str) -> Any:
    """One that never waits. It keeps the interpreter's lock, which costs more to release than the call takes."""
    return ctypes.PYFUNCTYPE(ctypes.c_int)((function, library()))


def failure(function: str, status: int) -> CudaError:
    name = ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    return CudaError(f"{function} failed with {name.value.decode() if name.value else status}")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise failure(function, status)


def _asked(function: str, kind: Any, *arguments: Any) -> Any:
    call(function, ctypes.byref(answer := kind()), *arguments)
    return answer


@cache
def primary_context(device: int) -> ctypes.c_void_p:
    """The context that torch uses, unless the caller has made another one current."""
    context: ctypes.c_void_p = _asked("cuDevicePrimaryCtxRetain", ctypes.c_void_p, _handle_of(device))
    return context


def _handle_of(device: int) -> int:
    return int(_asked("cuDeviceGet", ctypes.c_int, device).value)


@contextlib.contextmanager
def in_primary_context(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", primary_context(device))
    try:
        yield
    finally:
        _asked("cuCtxPopCurrent_v2", ctypes.c_void_p)


def in_callers_context(device: int) -> contextlib.AbstractContextManager[None]:
    """The current one if it is this device's. A green context has a default stream of its own, which must be ours."""
    is_set = _asked("cuCtxGetCurrent", ctypes.c_void_p).value
    is_devices = is_set and _asked("cuCtxGetDevice", ctypes.c_int).value == _handle_of(device)
    return contextlib.nullcontext() if is_devices else in_primary_context(device)


def function_here(cubin: bytes, name: str, shared_limit: int) -> ctypes.c_void_p:
    """In the current context. That is known by its number, since a later one may get the same handle."""
    call("cuCtxGetId", None, ctypes.byref(context := ctypes.c_uint64()))
    return load_function(cubin, name, shared_limit, context.value)


@cache
def load_function(cubin: bytes, name: str, shared_limit: int, context: int) -> ctypes.c_void_p:
    """A module is never unloaded, because a captured graph may still launch it."""
    if status := library().cuModuleLoadData(ctypes.byref(module := ctypes.c_void_p()), cubin):
        error = failure("cuModuleLoadData", status)
        if status in UNUSABLE_MODULE:
            raise SetupError(f"{error}. Update the driver, or install a torch whose CUDA knows this GPU.")
        raise error
    function: ctypes.c_void_p = _asked("cuModuleGetFunction", ctypes.c_void_p, module, name.encode())
    call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE, shared_limit)
    return function


class MapEncoder:
    """Writes a tensor map to `place`. Its `address`, `sizes` and `pitches` may change between two calls."""

    def __init__(self, place: ctypes.c_void_p, address: ctypes.c_void_p, tensor_map: TensorMap) -> None:
        def array(kind: Any, values: Sequence[int]) -> Any:
            return (kind * len(values))(*values)

        self.place, self.address, self.tensor_map = place, address, tensor_map
        self.sizes, self.pitches = (array(ctypes.c_uint64, numbers) for numbers in tensor_map.extents)
        rank = len(tensor_map.sizes)
        self._arguments = (
            *(place, MAP_TYPES[tensor_map.itemsize], rank, address, self.sizes, self.pitches),
            array(ctypes.c_uint32, tensor_map.box),
            array(ctypes.c_uint32, tensor_map.element_strides or [1] * rank),
            0,  # no interleave
            MAP_SWIZZLES[tensor_map.swizzle],
            0,  # no L2 promotion
            0,  # zeros beyond the bounds
        )

    def __call__(self) -> None:
        if status := library().cuTensorMapEncodeTiled(*self._arguments):
            raise failure("cuTensorMapEncodeTiled", status)
