"""Compiles and times many plans for one problem. The sweep and `tune` share it."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tma_transpose.ir.analysis import Analysis
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.kernels.source import Renderer
from tma_transpose.perf.checking import WrongResult, same_bits
from tma_transpose.perf.timing import Replay, copy_replays, set_count, time_replays
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime.binaries import Binary, binary_of
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.launch import launcher_of
from tma_transpose.runtime.signature import laid_out_copy


def compile_plans(plans: Iterable[Plan], renderer: Renderer = OWN_RENDERER) -> list[Binary]:
    """NVRTC, which takes most of the time, runs in parallel."""
    plans = list(plans)
    keys = [(one.kernel, one.gpu, renderer) for plan in plans for one in plan.passes]
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        found = {key: pool.submit(binary_of, *key) for key in dict.fromkeys(keys)}
        return [found[plan.kernel, plan.gpu, renderer].result() for plan in plans]
    finally:
        pool.shutdown(cancel_futures=True)


def device_of(arguments: Sequence[Any]) -> torch.device:
    """A tensor on the CPU may be a scalar beside them."""
    devices = [x.device for x in arguments if isinstance(x, Tensor)]
    return max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))


class Trials:
    """Works on copies, so the caller's tensors are never written.

    With `consumer`, a kernel that reads each output follows every launch, and is timed with it. The copy moves
    `moved_bytes`, by default the problem's, which count each move of a tensor as large as the result.
    """

    def __init__(
        self,
        analysis: Analysis,
        arguments: Sequence[Any],
        consumer: bool = False,
        renderer: Renderer = OWN_RENDERER,
        moved_bytes: int | None = None,
    ) -> None:
        problem, self._renderer = analysis.problem, renderer
        moved_bytes = moved_bytes or problem.moved_bytes
        sources = set(problem.sources)
        self._device, self._consumer = device_of(arguments), consumer
        self._sets = []
        for _ in range(set_count(moved_bytes)):
            inputs = [laid_out_copy(x) if place in sources else x for place, x in enumerate(arguments)]
            outputs = [
                torch.empty_strided(t.sizes, t.strides, dtype=getattr(torch, t.dtype), device=self._device)
                for t in (result.tensor for result in analysis.results)
            ]
            self._sets.append((inputs, outputs))
        self._copies = copy_replays(moved_bytes)
        self._call = Call(analysis, self._device, renderer=renderer)
        self._poison()
        self.expected = [output.clone() for output in self._launch(self._call.launch, *self._sets[0])]

    def measure(self, plans: Sequence[Plan]) -> tuple[list[float], float]:
        """Seconds for each plan, and for a copy. Each must first give the same bits as the heuristic's plan."""
        replays = {}
        for place, plan in enumerate(plans):
            outputs = self._poison()
            replays[place] = Replay(partial(self._launch, launcher_of(plan, self._device, self._renderer)), self._sets)
            if not all(map(same_bits, outputs, self.expected)):
                raise WrongResult(f"{plan.params} and the heuristic's parameters give different values")
        seconds, copy = time_replays(replays, self._copies)
        return list(seconds.values()), copy

    def _poison(self) -> list[Tensor]:
        _, outputs = self._sets[0]
        for output in outputs:
            _memory(output, torch.uint8).fill_(0xFF)
        return outputs

    def _launch(
        self, launcher: Callable[..., None], inputs: Sequence[Any], outputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        launcher(self._call.load_addresses(inputs) + self._call.store_addresses(outputs), inputs)
        if self._consumer:
            for output in outputs:
                _memory(output, torch.int32).neg()
        return outputs


def _memory(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=x.device).set_(x.untyped_storage())
