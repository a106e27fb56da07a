"""`tune`: a search around the heuristic's choice, on request."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tma_transpose.errors import Unsupported
from tma_transpose.perf.trials import Trials, compile_plans, device_of
from tma_transpose.planner import make_plan
from tma_transpose.planning.params import CHOICES, TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.runtime import launch
from tma_transpose.targets import analyze_target, renderer_of

MAX_ROUNDS = 4
MIN_GAIN = 1.003  # less than this is noise
SIZES = ("tile_size1", "tile_size2", "chunks_per_thread", "sub_tile_width", "lanes_along_free_side")


def tune(fd_or_fn: Any, inputs: Sequence[Any]) -> TransposeParams:
    """The fastest parameters found for these CUDA inputs, which it leaves unchanged. Paste the repr into `params=`.

    >>> def transposed(x):
    ...     return x.T.contiguous()
    >>> x = torch.randn(2048, 2048, device="cuda")
    >>> torch.equal(tt.fuse(transposed, params=tt.tune(transposed, [x]))(x), x.T)
    True
    """
    analysis, arguments = analyze_target(fd_or_fn, inputs)
    device = device_of(arguments)
    gpu, renderer = launch.gpu_of(device), renderer_of(fd_or_fn)
    settings: dict[str, Any] = {}
    best = make_plan(analysis.problem, gpu)
    with torch.cuda.device(device):
        trials = Trials(analysis, arguments, renderer=renderer)
        for _ in range(MAX_ROUNDS):
            found = {best.params: (settings, best)}
            for changed in neighbours(settings, best):
                with contextlib.suppress(Unsupported):
                    plan = make_plan(analysis.problem, gpu, TransposeParams(**changed))
                    found.setdefault(plan.params, (changed, plan))
            points = list(found.values())
            compile_plans((plan for _, plan in points), renderer)
            seconds, _ = trials.measure([plan for _, plan in points])
            if seconds[0] < min(seconds) * MIN_GAIN:
                break
            settings, best = points[seconds.index(min(seconds))]
    return best.params


def neighbours(settings: dict[str, Any], plan: Plan) -> Iterator[dict[str, Any]]:
    """One change each. The heuristic fills in whatever has not been changed yet."""
    chosen = plan.params.given()
    for name, values in CHOICES.items():
        yield from (settings | {name: value} for value in values)
    for name in chosen.keys() & SIZES:
        yield from (settings | {name: value} for value in (chosen[name] * 2, chosen[name] // 2))
    yield from (settings | {"resident_blocks": blocks} for blocks in (2, 3, 4, 5, 6, 8, 12, 32))
