"""Problem + GPU -> TransposeParams. Whatever the caller has set is kept, and the rest follows from it."""

from dataclasses import replace

from tma_transpose.errors import InvalidParams, Unsupported
from tma_transpose.heuristics.blocks import choose_blocks
from tma_transpose.heuristics.method import fastest_method, is_output_smem_transpose, workable_modes
from tma_transpose.heuristics.runs import choose_runs
from tma_transpose.heuristics.tiles import choose_tiles
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.params import Method, TransposeParams
from tma_transpose.planning.sides import arranged, is_transpose, tma_obstacle

__all__ = ["choose_params", "is_output_smem_transpose"]

TMA_FIELDS = ("is_output_smem_transpose", "use_tma_store", "interleave_rows")
SUB_TILE_FIELDS = ("elements_per_chunk", "sub_tile_width", "lanes_along_free_side")


def choose_params(problem: Problem, gpu: Gpu, given: TransposeParams | None = None) -> TransposeParams:
    if not (problem.inputs or problem.scalars):
        raise Unsupported("it has no tensor inputs")
    params = TransposeParams() if given is None else given
    if not isinstance(params, TransposeParams):
        raise TypeError(f"params must be a TransposeParams, not a {type(params).__name__}")
    if problem.recipe:
        return choose_blocks(problem, params)
    if params.method == "blocks":
        raise InvalidParams("method='blocks' is the kernel of `quantize`, and nothing is quantized. Drop it.")
    if params.method is None:
        params = replace(params, method=_choose_method(problem, gpu, params))
    _refuse_idle_fields(params)
    params = params.filled(store_cache_policy="normal")
    if params.method == "runs":
        return choose_runs(problem, gpu, params.filled(tile_order="output"))
    if params.method == "tma":
        params = _choose_sides(problem, gpu, params)
    else:
        params = params.filled(is_output_smem_transpose=False, use_tma_load=False, use_tma_store=False)
    return choose_tiles(arranged(problem, params), gpu, params)


def _choose_method(problem: Problem, gpu: Gpu, params: TransposeParams) -> Method:
    given = params.given().keys()
    if given & {*TMA_FIELDS, "use_tma_load"}:
        return "tma"
    if "whole_sectors" in given:
        return "runs"
    method = fastest_method(problem, gpu, may_use_runs=not given & set(SUB_TILE_FIELDS))
    has_policy = {params.cache_policy, params.store_cache_policy} - {None, "normal"}
    return "tma" if method == "registers" and has_policy else method


def _refuse_idle_fields(params: TransposeParams) -> None:
    """A field that a method ignores would let a caller believe in a kernel that never runs."""
    idle = {
        "tma": ("whole_sectors",),
        "registers": (*TMA_FIELDS, "use_tma_load", "whole_sectors"),
        "runs": (*TMA_FIELDS, *SUB_TILE_FIELDS),
    }[str(params.method)]
    if named := [f"{name}={value}" for name in idle if (value := getattr(params, name))]:
        raise InvalidParams(f"method={params.method!r} has no use for {', '.join(named)}. Drop one or the other.")


def _choose_sides(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    if not is_transpose(problem):
        raise InvalidParams("method='tma' needs a transpose, and all the tiled tensors have the same innermost axis.")
    if params.use_tma_load is False:
        params = params.filled(is_output_smem_transpose=True)
    elif params.use_tma_store is False:
        params = params.filled(is_output_smem_transpose=False)
    params = params.filled(
        is_output_smem_transpose=[*workable_modes(problem, gpu), is_output_smem_transpose(problem)][0]
    )
    tiled = arranged(problem, params)
    can_load = any(tma_obstacle(tiled, operand, gpu) is None for operand in tiled.inputs)
    mode = params.is_output_smem_transpose
    return params.filled(use_tma_load=can_load or not mode, use_tma_store=mode, interleave_rows=True)
