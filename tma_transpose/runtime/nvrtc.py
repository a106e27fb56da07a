"""CUDA source -> cubin. It needs no GPU."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cuda.bindings import nvrtc

from tma_transpose.errors import CudaError, Unsupported

# nvFuser's own options, so that arithmetic rounds as it does in stock kernels.
OPTIONS = ("--std=c++17", "-default-device", "-DNDEBUG", "--diag-suppress=177", "--ptxas-options=-v")


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    registers: int
    local_bytes: int  # spills, and arrays that did not stay in registers
    static_shared_bytes: int


def version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_source(text: str, architecture: str, options: Sequence[str] = ()) -> Compiled:
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"tma_transpose.cu", 0, [], [])

    def read(size: Callable[..., Any], content: Callable[..., Any]) -> bytes:
        buffer = bytearray(size(program)[1])
        content(program, buffer)
        return bytes(buffer)

    try:
        # The driver's own cache would answer without ptxas's report.
        flags = [f"--gpu-architecture={architecture}", *OPTIONS, *options, *["--no-cache"] * (version() >= (12, 9))]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION:
            # nvFuser lowers some operations that have no code for a dtype, or no instruction on this GPU.
            errors = [line.strip() for line in log.splitlines() if "error" in line]
            raise Unsupported(f"NVRTC cannot compile it for {architecture}: {' '.join(errors[:2]) or log}")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CudaError(f"NVRTC failed with {status.name}:\n{log}")
        cubin = read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)

    def reported(unit: str) -> int:
        return max(map(int, re.findall(rf"(\d+) {unit}", log)), default=0)

    return Compiled(cubin, ptx, reported("registers"), reported("bytes stack frame"), reported("bytes smem"))
