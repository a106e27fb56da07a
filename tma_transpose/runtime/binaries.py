"""Kernel -> Binary, through a cache in memory and one on disk. A hit neither renders nor compiles."""

import base64
import json
import threading
from dataclasses import astuple, dataclass
from functools import lru_cache

from tma_transpose.cache_folder import cache_folder, code_in, fingerprint, read_checked, store_checked
from tma_transpose.errors import KernelFault, Unsupported
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Parameter, Renderer
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.plan import Kernel, Plan
from tma_transpose.runtime import nvrtc
from tma_transpose.validators import check_shared_memory

# One for each kernel, so that threads which want the same compile it once, and hold up no others.
_locks: dict[str, threading.Lock] = {}


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    parameters: tuple[Parameter, ...]
    name: str
    registers: int
    local_bytes: int
    spills: bool


@lru_cache(maxsize=512)
def binary_of(kernel: Kernel, gpu: Gpu, renderer: Renderer = OWN_RENDERER) -> Binary:
    key = fingerprint(kernel, gpu.capability, nvrtc.version(), renderer.options, code_in(renderer.folders))
    path = cache_folder() / "kernels" / key
    with _locks.setdefault(key, threading.Lock()):
        if (entry := read_checked(path)) is not None:
            return _decoded(entry)
        store_checked(path, _encoded(binary := _built(kernel, gpu, renderer)))
    return binary


def has_spills(plan: Plan, renderer: Renderer = OWN_RENDERER) -> bool:
    return any(binary_of(one.kernel, one.gpu, renderer).spills for one in plan.passes)


def _built(kernel: Kernel, gpu: Gpu, renderer: Renderer) -> Binary:
    """The kernel's plan has passed the validators, so a refusal from here on is a fault of ours."""
    try:
        source = renderer.render(kernel, gpu)
        compiled = nvrtc.compile_source(source.text, gpu.capability, renderer.options)
        check_shared_memory(kernel.buffers, gpu, compiled.static_shared_bytes)
    except (Unsupported, KernelFault) as fault:
        tools = "{}, NVRTC {}.{}".format(gpu.name, *nvrtc.version())
        raise KernelFault.to_report(fault, f"{tools}, {kernel}") from fault
    usage = compiled.registers, compiled.local_bytes, compiled.spills
    return Binary(compiled.cubin, source.parameters, source.name, *usage)


def _encoded(binary: Binary) -> bytes:
    cubin, *rest = astuple(binary)
    return json.dumps([base64.b64encode(cubin).decode(), *rest]).encode()


def _decoded(entry: bytes) -> Binary:
    cubin, parameters, *rest = json.loads(entry)
    return Binary(base64.b64decode(cubin), tuple(Parameter(k, i, tuple(order)) for k, i, order in parameters), *rest)
