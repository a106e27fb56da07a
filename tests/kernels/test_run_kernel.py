"""The run kernel's gather, where a 16-byte vector crosses the end of an axis or a skew."""

import pytest
import torch
from cases import Copy, Layout, check_case

from tma_transpose.ir.problem import dense_strides

# The output's shape, its offset and the wanted run, in elements; then the jump steps that bytes get.
GATHERS = {
    "one axis, any shift": ((40, 201), 0, 64, (1,)),
    "one axis, shifts of half a vector": ((40, 200), 0, 64, (8,)),
    "rows of whole vectors": ((40, 6, 48), 0, 512, (16, 16, 16)),
    "rows of whole vectors, offset": ((40, 6, 48), 4, 512, (4, 4, 4)),
    "a row that ends just past a skew": ((40, 6, 33), 0, 512, (1, 1, 2)),
    "several rows in a vector": ((40, 70, 3), 0, 64, (1, 1)),
    "a halo of rows that moves the steps": ((40, 200, 6), 0, 64, (2, 2)),
    "several axes in a vector": ((40, 30, 2, 3, 2), 0, 128, (2, 2, 2, 4, 8)),
}


@pytest.mark.parametrize("kind", GATHERS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16], ids=str)
def test_a_vector_crosses_axes_and_skews(kind, dtype, device):
    shape, offset, run, steps = GATHERS[kind]
    source = Layout(dtype, shape, tuple(dense_strides(shape[::-1]))[::-1], 0)
    target = Layout(dtype, shape, tuple(dense_strides(shape)), offset)
    plan = check_case(Copy(source, target, {"method": "runs", "tile_size1": run, "tile_size2": 16}), device)
    assert plan.kernel.jump_steps == tuple(min(step, plan.kernel.vector) for step in steps)
