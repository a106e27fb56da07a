"""Launches one plan's kernel on one device."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from tma_transpose.errors import Unsupported
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.planning.gpu import Gpu, require_tma
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime import driver
from tma_transpose.runtime.arguments import Arguments, Geometry
from tma_transpose.runtime.binaries import binary_of
from tma_transpose.runtime.torch_private import current_stream


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda" or torch.version.hip:
        raise Unsupported(f"its tensors are on {device}, not on an NVIDIA GPU")
    card = torch.cuda.get_device_properties(device)
    gpu = Gpu(
        card.name,
        (card.major, card.minor),
        card.multi_processor_count,
        card.memory_clock_rate * 2e3 * card.memory_bus_width / 8,  # kHz, at two transfers a cycle
        card.L2_cache_size,
        card.shared_memory_per_multiprocessor,
        card.max_threads_per_multi_processor,
    )
    require_tma(gpu)
    return gpu


def launcher_of(plan: Plan, device: torch.device, renderer: Renderer = OWN_RENDERER) -> Callable[..., None]:
    """A function that launches each of the plan's passes."""
    launchers = [Launcher(one, device, renderer) for one in plan.passes]

    def launch_all(addresses: Sequence[int], inputs: Sequence[Any] = ()) -> None:
        for launcher in launchers:
            launcher.launch(addresses, inputs)

    return launch_all


class Launcher:
    def __init__(self, plan: Plan, device: torch.device, renderer: Renderer = OWN_RENDERER) -> None:
        binary = binary_of(plan.kernel, plan.gpu, renderer)
        self.plan, self.name = plan, binary.name
        self._device = device.index
        self._context = driver.primary_context(self._device).value
        self._load = partial(driver.function_here, binary.cubin, binary.name, plan.gpu.shared_bytes_per_block)
        with driver.in_primary_context(self._device):
            self._function = self._load()
        self.arguments = Arguments(plan, binary.parameters)
        self._held: Geometry | None = None
        self._config, self._current = self.arguments.config, ctypes.c_void_p()
        self._config_pointer, self._current_pointer = ctypes.byref(self._config), ctypes.byref(self._current)
        self._get_context = driver.instant("cuCtxGetCurrent")
        self._replace_address = driver.instant("cuTensorMapReplaceAddress")
        self._launch_kernel = driver.library().cuLaunchKernelEx
        self._lock = threading.Lock()  # the arguments are shared, until the driver has copied them

    def launch(self, addresses: Sequence[int], inputs: Sequence[Any] = (), geometry: Geometry | None = None) -> None:
        """`addresses` are the sources', then the outputs'. Scalars are in `inputs`. `geometry` is of another shape."""
        with self._lock:
            self._config.stream = current_stream(self._device)
            self._get_context(self._current_pointer)
            if self._current.value == self._context:
                self._launch(self._function, addresses, inputs, geometry or self.arguments.planned)
            else:
                with driver.in_callers_context(self._device):
                    self._launch(self._load(), addresses, inputs, geometry or self.arguments.planned)

    def _launch(self, function: ctypes.c_void_p, addresses: Sequence[int], inputs: Any, geometry: Geometry) -> None:
        arguments = self.arguments
        if geometry is self._held:
            arguments.fill(addresses, inputs)
            for encoder in arguments.encoders:
                if status := self._replace_address(encoder.place, encoder.address):
                    raise driver.failure("cuTensorMapReplaceAddress", status)
        else:
            self._held = None  # should it stop half way
            arguments.reshape(geometry)
            arguments.fill(addresses, inputs)
            for encoder in arguments.encoders:
                encoder()
            self._held = geometry
        if status := self._launch_kernel(self._config_pointer, function, arguments.table, None):
            raise driver.failure("cuLaunchKernelEx", status)
