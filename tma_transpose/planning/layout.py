"""Complete parameters -> the Plan of their method."""

from tma_transpose.errors import Unsupported
from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import round_up
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.block_plan import plan_blocks
from tma_transpose.planning.gpu import Gpu
from tma_transpose.planning.line_plan import plan_lines
from tma_transpose.planning.moves import Pattern
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_plan import plan_runs
from tma_transpose.planning.tile_plan import plan_tiles

MAX_PARAMETER_BYTES = 32764


def laid_out(problem: Problem, params: TransposeParams, gpu: Gpu) -> Plan:
    quantizing = plan_lines if params.chunks_per_thread or params.lanes_along_free_side else plan_blocks
    plan = {"runs": plan_runs, "blocks": quantizing}.get(str(params.method), plan_tiles)(problem, params, gpu)
    if (needed := _parameter_bytes(plan)) > MAX_PARAMETER_BYTES:
        raise Unsupported(f"its kernel parameters take {needed} bytes, and the limit is {MAX_PARAMETER_BYTES}")
    return plan


def _parameter_bytes(plan: Plan) -> int:
    """An upper bound: each tensor map may need 64 bytes of padding, and the first scalar 8."""
    windows = [Pattern.of(operand) for operand in plan.problem.operands if operand.window]
    numbers = 2 * len(plan.problem.sizes) * len(plan.problem.operands) + sum(1 + one.numbers for one in windows)
    pointers = len(plan.problem.operands) + sum(one.members for one in windows)
    tensors = 8 * pointers + numbers * (8 if plan.kernel.wide_indices else 4)
    maps = sum(tensor_map is not None for tensor_map in plan.tensor_maps)
    scalars = 0
    for scalar in plan.problem.scalars:
        scalars = round_up(scalars, ITEMSIZES[scalar.dtype]) + ITEMSIZES[scalar.dtype]
    return tensors + maps * (128 + 64) + 8 + scalars
