"""Problem + GPU -> TransposeParams: lists the legal candidates, prices each, and takes the cheapest.

Whatever the caller has set is kept, and the rest follows from it.
"""

from dataclasses import replace

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.heuristics.blocks import choose_blocks
from tma_transpose.heuristics.candidates import (
    cheapest,
    completions,
    legal_plans,
    methods_for,
    plans_of,
    refuse_tiny_matrices,
)
from tma_transpose.heuristics.changing import shared_plan
from tma_transpose.heuristics.sides import choose_sides, is_output_smem_transpose
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.division import needs_fill
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.params import Method, TransposeParams

__all__ = ["choose_params", "is_output_smem_transpose"]

TMA = TransposeParams(method="tma")
TMA_FIELDS = ("is_output_smem_transpose", "use_tma_store", "interleave_rows")
FILL_FIELDS = ("elements_per_chunk", "sub_tile_width")
SUB_TILE_FIELDS = (*FILL_FIELDS, "lanes_along_free_side")


def choose_params(problem: Problem, gpu: Gpu, given: TransposeParams | None = None) -> TransposeParams:
    """The cheapest candidate that has the `given` fields.

    >>> x = torch.empty(4096, 4096, device="meta")
    >>> plan = tt.explain(lambda x: x.T.contiguous(), [x]).plan
    >>> params = tt.heuristics.choose_params(plan.problem, plan.gpu, tt.TransposeParams(tile_size1=64))
    >>> params.method, params.tile_size1
    ('tma', 64)
    """
    if not (problem.inputs or problem.scalars):
        raise Unsupported("it has no tensor inputs")
    params = TransposeParams() if given is None else given
    if not isinstance(params, TransposeParams):
        raise TypeError(f"params must be a TransposeParams, not a {type(params).__name__}")
    if problem.recipe:
        return choose_blocks(problem, gpu, params)
    if params.method == "blocks":
        raise InvalidParams("method='blocks' is the kernel of `quantize`, and nothing is quantized. Drop it.")
    methods = _methods(problem, gpu, params)
    if params.given() or not (plans := plans_of(problem, gpu, methods)):
        return _completed(problem, gpu, params, methods)
    return (cheapest(plans) if problem.changing_axis is None else shared_plan(problem, plans)).params


def _completed(problem: Problem, gpu: Gpu, params: TransposeParams, methods: list[Method]) -> TransposeParams:
    """In the heuristic's own method where that is legal, so that a sweep stays within one. Else a plan says why not."""
    if len(methods) > 1 and (plans := plans_of(problem, gpu, methods)):
        own = cheapest(plans).params.method
        methods = sorted(methods, key=lambda method: method != own)
    illegal = []
    for method in methods:
        _refuse_idle_fields(problem, with_method := replace(params, method=method))
        if plans := legal_plans(problem, gpu, listed := completions(problem, gpu, with_method)):
            return cheapest(plans).params
        illegal += listed
    return illegal[0]


def _methods(problem: Problem, gpu: Gpu, params: TransposeParams) -> list[Method]:
    """Those that the given fields belong to."""
    given = params.given().keys()
    if params.method:
        return [params.method]
    if given & {*TMA_FIELDS, "use_tma_load"}:
        return ["tma"]
    if "whole_sectors" in given:
        return ["runs"]
    methods = [method for method in methods_for(problem, gpu) if method != "runs" or not given & set(SUB_TILE_FIELDS)]
    if "runs" not in methods:
        refuse_tiny_matrices(problem, gpu)
    if params.cache_policy not in (None, "normal"):  # only TMA and bulk loads take it
        methods = [m for m in methods if m == "runs" or (m == "tma" and choose_sides(problem, gpu, TMA).use_tma_load)]
    if params.store_cache_policy not in (None, "normal"):
        methods = [method for method in methods if method == "tma"]
    return methods or ["tma"]


def _refuse_idle_fields(problem: Problem, params: TransposeParams) -> None:
    """A field that a method ignores would let a caller believe in a kernel that never runs."""
    idle = {
        "tma": ("whole_sectors",),
        "registers": (*TMA_FIELDS, "use_tma_load", "whole_sectors"),
        "runs": (*TMA_FIELDS, *(() if needs_fill(problem) else FILL_FIELDS)),
    }[str(params.method)]
    if named := [f"{name}={value}" for name in idle if (value := getattr(params, name))]:
        raise InvalidParams(f"method={params.method!r} has no use for {', '.join(named)}. Drop one or the other.")
