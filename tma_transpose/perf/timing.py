"""Times candidates by replaying CUDA graphs over more data than L2 holds. docs/performance.md has the method."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tma_transpose.ir.integers import ceil_div

MIN_SETS, MAX_SETS, MIN_TOTAL_BYTES = 6, 200, 800_000_000
ROUNDS = 9
# Once the driver gets memory back, every kernel on an H100 takes 15% longer, for 2 ms a gigabyte. This is twice that.
SECONDS_FOR_A_FREED_BYTE = 4e-12
Key = TypeVar("Key")


def set_count(moved_bytes: int) -> int:
    return min(max(ceil_div(MIN_TOTAL_BYTES, moved_bytes), MIN_SETS), MAX_SETS)


class Replay:
    """One call for each input set, each with its own output."""

    def __init__(self, run: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> None:
        run(*sets[0])  # compiling has no place in a capture
        self.graph, self.calls, self._sets = torch.cuda.CUDAGraph(), len(sets), sets
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self.graph.capture_begin()
            try:
                self._outputs = [run(*inputs) for inputs in sets]
            finally:
                self.graph.capture_end()


def copy_replays(moved_bytes: int) -> list[Replay]:
    """The yardstick is the faster of these, since `clone` alone is slow at some sizes."""
    _free_earlier_graphs()
    words = max(moved_bytes // 8, 1)
    sets = [
        [torch.randint(2**31 - 1, (words,), dtype=torch.int32, device="cuda")] for _ in range(set_count(moved_bytes))
    ]
    return [Replay(torch.clone, sets), Replay(torch.neg, sets)]


def _free_earlier_graphs() -> None:
    """Each had a pool of its own, which a capture cannot reclaim."""
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((held - torch.cuda.memory_reserved()) * SECONDS_FOR_A_FREED_BYTE)


def time_replays(replays: Mapping[Key, Replay], copies: Sequence[Replay]) -> tuple[dict[Key, float], float]:
    """Seconds for one call of each candidate, and of the copy. They take turns, so that drift meets all alike."""
    turns = [*replays.values(), *copies]
    events = [[(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in turns] for _ in range(ROUNDS)]
    for pairs in events:
        for replay, (start, end) in zip(turns, pairs, strict=True):
            replay.graph.replay()  # it leaves L2 as its own run would, and hides the launch of the timed one
            start.record()
            replay.graph.replay()
            end.record()
    torch.cuda.synchronize()
    seconds = [
        statistics.median(start.elapsed_time(end) for start, end in pairs) / 1e3 / replay.calls
        for replay, pairs in zip(turns, zip(*events, strict=True), strict=True)
    ]
    return dict(zip(replays, seconds, strict=False)), min(seconds[len(replays) :])


def host_seconds(calls: Mapping[Key, Callable[[], Any]], repeats: int = 300) -> dict[Key, float]:
    """The CPU's time for one call, with no graph. Too few calls are queued for the GPU to hold it back."""
    samples: dict[Key, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            samples[name].append((time.perf_counter() - start) / repeats)
    return {name: statistics.median(found[1:]) for name, found in samples.items()}
