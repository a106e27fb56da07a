"""Which side of a TMA kernel transposes: the count rule, and the guard against an empty list of loads or stores."""

from tma_transpose.errors import InvalidParams
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.sides import arranged, is_transpose, layout_groups, tma_obstacle, transposing_operands


def is_output_smem_transpose(problem: Problem) -> bool:
    """The count rule: the smaller group of operands crosses swizzled shared memory.

    Where all inputs have one layout and all outputs the other, that is `n_inputs > n_outputs`.

    >>> x, y = torch.empty(2, 4096, 4096, device="meta")
    >>> tt.heuristics.is_output_smem_transpose(tt.explain(lambda x, y: (x + y).T.contiguous(), [x, y]).plan.problem)
    True
    """
    return layout_groups(problem)[0].outputs > 0


def workable_modes(problem: Problem, gpu: Gpu) -> list[bool]:
    """The values of is_output_smem_transpose whose side TMA can address, the count rule's first."""
    modes = []
    for mode in (rule := is_output_smem_transpose(problem), not rule):
        if mode or any(group.inputs for group in layout_groups(problem)):
            params = TransposeParams(is_output_smem_transpose=mode)
            tiled = arranged(problem, params)
            if any(tma_obstacle(tiled, operand, gpu) is None for operand in transposing_operands(tiled, params)):
                modes.append(mode)
    return modes


def choose_sides(problem: Problem, gpu: Gpu, params: TransposeParams) -> TransposeParams:
    if params.method == "registers":
        return params.filled(is_output_smem_transpose=False, use_tma_load=False, use_tma_store=False)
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
