"""CUDA source -> a module for the driver, with the NVRTC that torch brings. It needs no GPU."""

import ctypes
import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tma_transpose.errors import CudaError, KernelFault, SetupError
from tma_transpose.kernels.source import HEADERS
from tma_transpose.runtime.machine_code import SPARE_NO_REGISTERS, has_lost_a_result

# They are also nvFuser's own, so that its kernels round as they do in stock.
OPTIONS = ("--std=c++17", "-default-device", "-DNDEBUG", "--diag-suppress=177", "--ptxas-options=-v")
COMPILATION_FAILED = 6  # an nvrtcResult


@dataclass(frozen=True)
class Compiled:
    cubin: bytes  # or PTX, for a family of cards that is newer than NVRTC
    ptx: str
    registers: int
    local_bytes: int  # spills, and arrays that did not stay in registers
    static_shared_bytes: int
    spills: bool


@cache
def library() -> ctypes.CDLL:
    """From NVIDIA's wheels, or else from the system, for a torch that came from conda or a container."""
    major = (torch.version.cuda or "13").split(".")[0]
    name, wheels = f"libnvrtc.so.{major}", importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    path = next((path for root in roots for path in Path(root).glob(f"*/lib/{name}")), None)
    try:
        for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*") if path else ():
            ctypes.CDLL(builtins)  # NVRTC asks for it by name alone
        return ctypes.CDLL(path or name)
    except OSError as error:
        raise SetupError(f"NVRTC did not load ({error}). Install a build of torch for CUDA 12 or 13.") from error


@cache
def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def known_capabilities() -> list[tuple[int, int]]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    _call("nvrtcGetSupportedArchs", found := (ctypes.c_int * count.value)())
    return [divmod(number, 10) for number in found]


def compile_source(text: str, capability: tuple[int, int], options: Sequence[str] = ()) -> Compiled:
    """A card that NVRTC does not know gets its family's first cubin, or the PTX of an older family."""
    # Only a family's first chip serves all of it: 10.1 is not a step on the way to 10.3.
    target = max(
        known for known in known_capabilities() if known == capability or (known < capability and not known[1])
    )
    architecture = "sm_{}{}".format(*target) + "a" * (target == capability)
    flags = [f"--gpu-architecture={architecture}", f"--include-path={HEADERS}", *OPTIONS, *options]
    flags += ["--no-cache"] * (version() >= (12, 9))  # the driver's own cache would answer without ptxas's report
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), text.encode(), b"tma_transpose.cu", 0, None, None)

    def read(what: str) -> bytes:
        size = ctypes.c_size_t()
        _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        _call(f"nvrtcGet{what}", program, content := ctypes.create_string_buffer(size.value))
        return content.raw

    try:
        listed = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
        status = library().nvrtcCompileProgram(program, len(flags), listed)
        log = read("ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            errors = [line.strip() for line in log.splitlines() if "error" in line and status == COMPILATION_FAILED]
            raise KernelFault(f"NVRTC failed with status {status} for {architecture}: {' '.join(errors[:3]) or log}")
        ptx = read("PTX")
        module = read("CUBIN") if target[0] == capability[0] else ptx
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))

    # Only the kernel's own count: a function that it calls saves registers in any case.
    spills = bool(re.search(r"properties for \w*tma_transpose\w*\n.* [1-9]\d* bytes spill stores", log))
    is_wrong = has_lost_a_result(module, capability)
    if (spills or is_wrong) and SPARE_NO_REGISTERS not in options:
        return compile_source(text, capability, (*options, SPARE_NO_REGISTERS))
    if is_wrong:
        raise KernelFault(f"ptxas lost a result of predicate logic for {architecture}")

    def reported(unit: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {unit}", log)), default=0)

    registers, local_bytes, shared_bytes = map(reported, ("registers", "bytes stack frame", "bytes smem"))
    return Compiled(module, ptx.decode().rstrip("\0"), registers, local_bytes, shared_bytes, spills)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise CudaError(f"{function} failed with status {status}")
