"""Runs a plan's generated source on the CPU, with the arguments that the real launcher packs."""

import ctypes
import functools
import subprocess
import uuid
from pathlib import Path

from tma_transpose.cache_folder import fingerprint
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import HEADERS
from tma_transpose.runtime.arguments import Arguments

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-w", "-fpermissive", "-fPIC", "-fno-gnu-unique", "-pipe", f"-I{HERE}", f"-I{HEADERS}"]
# Without the C++ library and its tables, a kernel builds in two thirds of the time.
COMPILER += ["-fno-threadsafe-statics", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-use-linker-plugin"]
LINKING = ["-shared", "-Wl,-Bsymbolic", "-nodefaultlibs", "-lm", "-lgcc"]
FAULTS = ["deadlock", "out of bounds", "misaligned", "shared overrun", "unfenced store", "device-side assert"]


class EmulatorFault(AssertionError):
    pass


class TensorMap(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("strides", ctypes.c_long * 5),
        ("sizes", ctypes.c_int * 5),
        ("box", ctypes.c_int * 5),
        *((name, ctypes.c_int) for name in ("rank", "itemsize", "swizzle")),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        *((name, ctypes.c_uint) for name in ("threads", "shared_bytes", "range_count")),
        *((name, ctypes.c_void_p) for name in ("ranges", "arguments")),
    )


def _on_nvfusers_runtime(source, wide_indices):
    """Its scalar functions come from its own prelude, as edited, so that a wrong one shows here too."""
    start = source.prelude.index("__device__ constexpr int ceilDiv(")
    functions = source.prelude[start : source.prelude.index("template <typename T>\nbool isfinite(", start)]
    kernel = source.kernel[source.kernel.index('extern "C"') :]
    return (
        f'using nvfuser_index_t = {"long" if wide_indices else "int"};\n#include "nvfuser.h"\n'
        f"namespace nvf {{\n{functions}{kernel}}}\nusing nvf::{source.name};\n"
    )


def _compiled(name, *options, code=""):
    """It is kept on disk, under everything that shapes it."""
    path = _folder() / name
    if not path.exists():
        draft = path.with_name(uuid.uuid4().hex)
        subprocess.run([*COMPILER, *options, "-o", draft], input=code.encode(), check=True)
        draft.replace(path)
    return path


@functools.cache
def _folder():
    version = subprocess.check_output([COMPILER[0], "--version"])
    headers = [*HERE.glob("*.h"), *HERE.glob("*.cuh"), *HEADERS.glob("*.cuh")]
    folder = HERE.parents[1] / "build" / "emulator" / fingerprint(version, COMPILER, files=headers)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def build(kernel, gpu, renderer, edit):
    source, options = renderer.render(kernel, gpu), ["-xc++", "-", *LINKING]
    if source.name.endswith("nvfuser"):
        code = _on_nvfusers_runtime(source, kernel.wide_indices)
    else:
        headers = _compiled("common.h.gch", "-xc++-header", HERE / "common.h")
        code, options = source.kernel, ["-include", headers.with_suffix(""), *options]
    code = (edit(code) if edit else code) + f"\nvoid enterKernel() {{ callKernel({source.name}); }}\n"
    return ctypes.CDLL(_compiled(f"{fingerprint(code)}.so", *options, code=code)), source.name, source.parameters


class EmulatedLauncher:
    """Stands where runtime.launch.Launcher does. `edit` breaks the source, for tests of the emulator itself."""

    def __init__(self, plan, device=None, renderer=OWN_RENDERER, edit=None):
        self.plan = plan
        self._library, self.name, parameters = build(plan.kernel, plan.gpu, renderer, edit)
        self.arguments = Arguments(plan, parameters)

    def launch(self, addresses, inputs=(), geometry=None):
        arguments, config = self.arguments, self.arguments.config
        offsets, spans, _ = geometry = geometry or arguments.planned
        arguments.reshape(geometry)
        arguments.fill(addresses, inputs)
        for encoder in arguments.encoders:
            m = encoder.tensor_map
            sizes, strides = tuple(encoder.sizes), (1, *(pitch // m.itemsize for pitch in encoder.pitches))
            encoded = TensorMap(encoder.address, strides, sizes, m.box, len(m.box), m.itemsize, m.swizzle)
            ctypes.memmove(encoder.place, ctypes.byref(encoded), ctypes.sizeof(encoded))
        ranges = (ctypes.c_void_p * (2 * len(addresses)))()
        for place, (address, offset, span) in enumerate(zip(addresses, offsets, spans, strict=True)):
            ranges[2 * place : 2 * place + 2] = address + offset, address + offset + span
        pointers = map(ctypes.addressof, (ranges, arguments.table))
        launch = Launch(config.grid, config.block[0], config.shared_bytes, len(addresses), *pointers)
        if faults := self._library.emulate(ctypes.byref(launch)):
            raise EmulatorFault([name for bit, name in enumerate(FAULTS) if faults >> bit & 1], self.plan.params)


class Unlaunched:
    """A launcher's arguments, with no kernel behind them."""

    def __init__(self, plan, device, renderer=OWN_RENDERER):
        self.arguments = Arguments(plan, renderer.render(plan.kernel, plan.gpu).parameters)
