"""Problem -> TransposeParams -> a validated Plan."""

from dataclasses import replace

from tma_transpose.errors import KernelFault, Unsupported, ValidationError
from tma_transpose.heuristics import choose_params
from tma_transpose.ir.dtypes import ITEMSIZES
from tma_transpose.ir.integers import round_up
from tma_transpose.ir.problem import Problem
from tma_transpose.planning.block_plan import plan_blocks
from tma_transpose.planning.gpu import Gpu, require_tma
from tma_transpose.planning.params import TransposeParams
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_plan import plan_runs
from tma_transpose.planning.tile_plan import plan_tiles
from tma_transpose.validators import validate

MAX_PARAMETER_BYTES = 32764


def make_plan(problem: Problem, gpu: Gpu, params: TransposeParams | None = None) -> Plan:
    require_tma(gpu)
    is_own_choice, plan = params in (None, TransposeParams()), _laid_out(problem, gpu, params)
    try:
        validate(plan)
    except ValidationError as fault:
        if is_own_choice:
            raise KernelFault.to_report(fault, f"{gpu.name}, {problem}") from fault
        raise
    return plan


def plan_like(problem: Problem, model: Plan, given: TransposeParams | None) -> Plan:
    """Makes the plan `model` again, from its own problem in symbols and the same parameters, and validates it.

    The run kernel's tile is kept, since pricing the candidates takes thousands of steps.
    """
    if model.params.method == "runs":
        given = (given or TransposeParams()).filled(
            tile_size1=model.params.tile_size1, tile_size2=model.params.tile_size2
        )
    plan = _laid_out(problem, model.gpu, given)
    if [(one.params, one.kernel) for one in plan.passes] != [(one.params, one.kernel) for one in model.passes]:
        raise KernelFault.to_report("one shape has two plans", f"{model.gpu.name}, {problem}")
    *earlier, last = (replace(one, kernel=same.kernel) for one, same in zip(plan.passes, model.passes, strict=True))
    validate(plan := replace(last, earlier=tuple(earlier)))
    return plan


def _laid_out(problem: Problem, gpu: Gpu, given: TransposeParams | None) -> Plan:
    params = choose_params(problem, gpu, given)
    plan = {"runs": plan_runs, "blocks": plan_blocks}.get(str(params.method), plan_tiles)(problem, params, gpu)
    if (needed := _parameter_bytes(plan)) > MAX_PARAMETER_BYTES:
        raise Unsupported(f"its kernel parameters take {needed} bytes, and the limit is {MAX_PARAMETER_BYTES}")
    return plan


def _parameter_bytes(plan: Plan) -> int:
    """An upper bound: each tensor map may need 64 bytes of padding, and the first scalar 8."""
    stages = [stage for operand in plan.problem.operands for stage in operand.stages]
    numbers = 2 * len(plan.problem.sizes) * len(plan.problem.operands) + sum(3 + 5 * len(s.digits) for s in stages)
    tensors = 8 * len(plan.problem.operands) + numbers * (8 if plan.kernel.wide_indices else 4)
    maps = sum(tensor_map is not None for tensor_map in plan.tensor_maps)
    scalars = 0
    for scalar in plan.problem.scalars:
        scalars = round_up(scalars, ITEMSIZES[scalar.dtype]) + ITEMSIZES[scalar.dtype]
    return tensors + maps * (128 + 64) + 8 + scalars
