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
# The CUresults of a module that the driver cannot use: an invalid image, none for the card, or PTX that is too new.
UNUSABLE_MODULE = (200, 209, 218, 221, 222)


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


def failure(function: str, status: int) -> CudaError:
    name = ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    return CudaError(f"{function} failed with {name.value.decode() if name.value else status}")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise failure(function, status)


@cache
def primary_context(device: int) -> ctypes.c_void_p:
    """The context that torch uses."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(handle), device)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    return context


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@cache
def load_function(cubin: bytes, name: str, device: int, shared_limit: int) -> ctypes.c_void_p:
    """A module is never unloaded, because a captured graph may still launch it."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with on_device(device):
        if status := library().cuModuleLoadData(ctypes.byref(module), cubin):
            error = failure("cuModuleLoadData", status)
            if status in UNUSABLE_MODULE:
                raise SetupError(f"{error}. Update the driver, or install a torch whose CUDA knows this GPU.")
            raise error
        call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_SIZE, shared_limit)
    return function


def encode_tensor_map(place: ctypes.c_void_p, tensor_map: TensorMap) -> None:
    def array(kind: Any, values: Sequence[int]) -> Any:
        return (kind * max(len(values), 1))(*values)

    rank = len(tensor_map.sizes)
    call(
        "cuTensorMapEncodeTiled",
        place,
        MAP_TYPES[tensor_map.itemsize],
        rank,
        ctypes.c_void_p(tensor_map.address),
        array(ctypes.c_uint64, tensor_map.sizes),
        array(ctypes.c_uint64, [stride * tensor_map.itemsize for stride in tensor_map.strides[1:]]),
        array(ctypes.c_uint32, tensor_map.box),
        array(ctypes.c_uint32, tensor_map.element_strides or [1] * rank),
        0,  # no interleave
        MAP_SWIZZLES[tensor_map.swizzle],
        0,  # no L2 promotion
        0,  # zeros beyond the bounds
    )
