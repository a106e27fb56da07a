"""Kernel -> Binary, through a cache in memory and one on disk. A hit needs neither nvFuser nor NVRTC."""

import base64
import contextlib
import json
from dataclasses import astuple, dataclass
from functools import cache, lru_cache
from pathlib import Path

from tma_transpose.cache_folder import cache_folder, fingerprint, store
from tma_transpose.kernels.run_source import run_source
from tma_transpose.kernels.source import Parameter, Source
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.plan import Kernel
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.planning.tile_kernel import TileKernel
from tma_transpose.runtime import nvrtc
from tma_transpose.validators import check_shared_memory

GENERATORS = ("ir", "kernels", "nvfuser", "planning", "runtime")


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    parameters: tuple[Parameter, ...]
    registers: int
    local_bytes: int


def source_of(kernel: Kernel) -> Source:
    if isinstance(kernel, RunKernel):
        return run_source(kernel)
    from tma_transpose.nvfuser.lower import tile_source  # loads nvFuser

    assert isinstance(kernel, TileKernel)
    return tile_source(kernel)


@lru_cache(maxsize=512)
def binary_of(kernel: Kernel, gpu: Gpu, options: tuple[str, ...] = ()) -> Binary:
    key = fingerprint(kernel, gpu.architecture, options, _generator())
    path = cache_folder() / "kernels" / key
    with contextlib.suppress(OSError):
        checksum, _, entry = path.read_bytes().partition(b"\n")
        if checksum == fingerprint(key, entry).encode():
            return _decoded(entry)
    source = source_of(kernel)
    compiled = nvrtc.compile_source(source.text, gpu.architecture, options)
    check_shared_memory(kernel.buffers, gpu, compiled.static_shared_bytes)
    binary = Binary(compiled.cubin, source.parameters, compiled.registers, compiled.local_bytes)
    entry = _encoded(binary)
    store(path, fingerprint(key, entry).encode() + b"\n" + entry)
    return binary


@cache
def _generator() -> str:
    """Changes with any code that shapes a kernel."""
    folders = (Path(__file__).parent.parent / name for name in GENERATORS)
    files = (file for folder in folders for file in folder.iterdir() if file.suffix in (".py", ".cuh", ".h", ".cpp"))
    return fingerprint(files=files)


def _encoded(binary: Binary) -> bytes:
    cubin, *rest = astuple(binary)
    return json.dumps([base64.b64encode(cubin).decode(), *rest]).encode()


def _decoded(entry: bytes) -> Binary:
    cubin, parameters, *rest = json.loads(entry)
    return Binary(base64.b64decode(cubin), tuple(Parameter(k, i, tuple(order)) for k, i, order in parameters), *rest)
