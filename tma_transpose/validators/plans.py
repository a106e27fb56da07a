"""The gate that every plan passes, whether the heuristic, a user or the sweep chose its parameters."""

import logging

from tma_transpose.errors import ValidationError
from tma_transpose.planning.division import gathered
from tma_transpose.planning.plan import Plan
from tma_transpose.planning.run_kernel import RunKernel
from tma_transpose.validators.alignment import check_runs, check_tensor_map
from tma_transpose.validators.bank_conflicts import bank_conflict_ways
from tma_transpose.validators.shared_memory import check_shared_memory

logger = logging.getLogger("tma_transpose")


def validate(plan: Plan) -> None:
    """Bank conflicts cost only time, so they are logged. The axis graph is checked when nvFuser has scheduled it.

    >>> plan = tt.explain(lambda x: x.T.contiguous(), [torch.empty(4096, 4096, device="meta")]).plan
    >>> tt.validators.validate(plan)
    """
    for one in plan.passes:
        check_limits(one)
    if (ways := bank_conflict_ways(plan)) > 1:
        logger.debug("%r has %d-way bank conflicts", plan.params, ways)


def check_limits(plan: Plan) -> None:
    for operand, tensor_map in zip(plan.problem.operands, plan.tensor_maps, strict=True):
        if tensor_map is not None:
            if not operand.is_tiled:
                raise ValidationError(
                    f"{operand.name}: it is broadcast, and a TMA box would load zeros for its repeats"
                )
            check_tensor_map(tensor_map, plan.gpu)
    if isinstance(plan.kernel, RunKernel):
        for load, operand in zip(plan.kernel.loads, gathered(plan.problem).inputs, strict=True):
            check_runs(load, operand.strides)
    check_shared_memory(plan.kernel.buffers, plan.gpu)
