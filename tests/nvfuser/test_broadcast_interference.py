"""The broadcast validator, on TMA schedules written by hand."""

from dataclasses import replace

import pytest
import torch
from definitions import P, define, ops
from support import meta, plan_of

import tma_transpose as tt
from tma_transpose.nvfuser.native import nv, working_on
from tma_transpose.validators import check_broadcast_interference, validate

ROWS, ROW = 8, 64


def flattened(box, on_tma, bias_shape):
    """x + bias, merged into one axis and then cut into boxes. One operand is loaded by TMA."""
    fusion = nv.Fusion()
    with working_on(fusion):
        x, bias = (nv.define_tensor(list(shape), True, nv.DataType.Float) for shape in ((ROWS, ROW), bias_shape))
        fusion.add_input(x)
        fusion.add_input(bias)
        fusion.add_output(total := ops.add(x, ops.broadcast(bias, [True, False]) if bias.ndim == 1 else bias))
        staged = {"x": x, "bias": bias}[on_tma].cache_after(nv.LoadStoreOpType.tma)
        staged.set_memory_type(nv.MemoryType.shared)
        total.merge(0, 1)
        for extent in reversed(box):
            total.split(0, extent)
        nv.schedule.transform_like(total)
        total.axis(0).parallelize(nv.ParallelType.grid_x)
        total.axis(-1).parallelize(nv.ParallelType.block_x)
        nv.schedule.parallelize_like(total)
        for axis in staged.get_loop_domain()[1:]:
            axis.parallelize(nv.ParallelType.tma)
        staged.set_allocation_domain(staged.get_loop_domain(), True)
        nv.schedule.inline_most()
    return fusion


@pytest.mark.parametrize("bias_shape", [(ROW,), (1, ROW), (ROWS, 1)], ids=["downstream", "global row", "global column"])
@pytest.mark.parametrize("box", [(128,), (48,), (4, 32)], ids=str)
def test_a_box_across_the_broadcast_is_rejected(box, bias_shape):
    with pytest.raises(tt.ValidationError, match="zeros in place of repeats"):
        check_broadcast_interference(tt.axis_graph(flattened(box, "bias", bias_shape)))


@pytest.mark.parametrize(("box", "on_tma"), [((128,), "x"), ((4, 32), "x"), ((32,), "bias"), ((64,), "bias")])
def test_a_bias_on_plain_loads_or_in_a_box_that_divides_the_row_is_accepted(box, on_tma):
    graph = tt.axis_graph(flattened(box, on_tma, (ROW,)))
    assert len(graph.copies) == 1
    check_broadcast_interference(graph)


def test_a_plan_that_gives_a_bias_a_tensor_map_is_rejected():
    inputs = [meta(512, 512), meta(1, 512)]
    plan = plan_of(define(lambda x, bias: P(ops.add(x, bias)), *inputs), inputs, method="tma")
    with pytest.raises(tt.ValidationError, match="input 1: it is broadcast"):
        validate(replace(plan, tensor_maps=(plan.tensor_maps[0],) * 3))


@pytest.mark.gpu
@pytest.mark.parametrize(("box", "is_rejected"), [((32,), False), ((128,), True)])
def test_on_the_gpu_a_rejected_schedule_loads_zeros(box, is_rejected):
    inputs = [torch.zeros(ROWS, ROW, device="cuda"), torch.arange(1.0, ROW + 1, device="cuda")]
    with working_on(fusion := flattened(box, "bias", (ROW,))):
        executor = nv.KernelExecutor()
        executor.compile(fusion, inputs)
        (found,) = executor.run(inputs)
    is_wrong = found != inputs[1]
    assert bool(is_wrong.any()) == is_rejected and bool((found[is_wrong] == 0).all())
