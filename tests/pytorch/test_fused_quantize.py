"""`quantize` at the end of a fused function gives the bits that it gives after eager's ops."""

import pytest
import torch
from quantizing import BLOCKS, assert_same, awkward, reference
from support import FP8, T, assert_identical
from torch.nn import functional as F

import tma_transpose as tt


def swiglu(x, bias):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


BEFORE = {
    "swiglu": swiglu,
    "swiglu over tokens": lambda x, bias: swiglu(x + bias, None).flatten(0, 1),
    "interleaved": lambda x, bias: x[..., ::2] * x[..., 1::2].relu(),
    "float32": lambda x, bias: x.float() * 0.3 + bias,
    "transposed": lambda x, bias: (x * 0.3 + bias).mT,
    "mixed layouts": lambda x, bias: x[0, :, :75] + x[1, :, 1:76].T,
}


@pytest.mark.parametrize("name", BEFORE)
def test_what_comes_before_costs_no_pass(name, device, launches):
    x, bias = (torch.randn(shape, device=device).mul(3).bfloat16() for shape in ((2, 75, 272), (272,)))
    found = tt.fuse(lambda *inputs: tt.quantize(BEFORE[name](*inputs), (1, 128)), strict=True)(x, bias)
    assert launches.names == ["tma_transpose_quantize"]
    assert_same(found, reference(BEFORE[name](x, bias), (1, 128)))
    assert [part.stride() for part in found] == [part.stride() for part in tt.quantize(BEFORE[name](x, bias), (1, 128))]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_bias_does_not_leak_past_a_ragged_edge_or_into_the_padding(block, device, launches):
    bias = torch.nn.Parameter(torch.randn(133, device=device) * 100)
    x = torch.randn(131, 133, device=device) / 100 - bias.detach()
    found = tt.fuse(lambda x: tt.quantize(x + bias, block, pad_to=32), strict=True)(x)
    assert_same(found, reference(x + bias, block, pad_to=32))
    assert launches.names[-1] == "tma_transpose_quantize" and len(launches) == (3 if isinstance(block, str) else 1)


@pytest.mark.parametrize("block", ["row", (1, 128)], ids=str)
def test_other_results_come_from_the_same_kernel(block, device, launches):
    def function(x, offsets, floor):
        hidden = x.relu()
        scale_t = tt.quantize(hidden, block, offsets=offsets, amax_floor=floor, pad_to=16).scale_t
        return {"scale_t": scale_t, "hidden": hidden, "mask": x > 0, "x": x}

    x, fused = awkward((150, 136), torch.float16, device, finite=True), tt.fuse(function, strict=True)
    for ends, floor in (([3, 150], 0.0), ([140, 149], 2.0)):
        offsets = torch.tensor(ends, dtype=torch.int32, device=device) if block == "row" else None
        launches.clear()
        found = fused(x, offsets, floor)
        assert launches.names.count("tma_transpose_quantize") == 1 and found["x"] is x
        expected = function(x, offsets, floor)
        assert_identical(found["scale_t"], expected["scale_t"])
        assert all(torch.equal(found[name], expected[name]) for name in ("hidden", "mask"))


def test_parameters_change_no_value(device, launches):
    x, params = awkward((300, 264), torch.bfloat16, device), tt.TransposeParams(tile_order="output", resident_blocks=1)
    assert_same(tt.fuse(lambda x: tt.quantize(x, (1, 32)), params, strict=True)(x), reference(x, (1, 32)))
    assert launches[0].problem.scalars[-1].value is True and launches[0].shared_bytes > 200_000


@pytest.mark.gpu
@pytest.mark.parametrize("block", ["row", (1, 128)], ids=str)
def test_tune_finds_parameters_that_fuse_takes(block, launches):
    def function(x):
        return tt.quantize(x, block)

    x = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    params = tt.tune(function, [x])
    assert len({plan.params for plan in launches}) > 4
    assert_same(tt.fuse(function, params, strict=True)(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cell: tt.quantize(x, (1, 128)).scale * 2,
        lambda x, cell: tt.quantize(x, "row", offsets=x[0, :2].int().clamp(48, 48)).scale_t,
        lambda x, cell: tt.cast_transpose(x, FP8, amax=cell)[1].float() * cell,
        lambda x, cell: (tt.cast_transpose(x, FP8, amax=cell), x.T + 1)[1][:4] * 2,
    ],
)
def test_what_one_kernel_cannot_do_takes_several(function, device, launches):
    x, cells = torch.randn(48, 64, device=device), torch.zeros(2, 1, device=device)
    found = tt.fuse(function, strict=True)(x, cells[0])
    assert len(launches) > 1
    torch.testing.assert_close((found, cells[0]), (function(x, cells[1]), cells[1]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x, ends: [tt.quantize(x, (1, 128)).scale, tt.quantize(-x, (1, 128)).scale], 2),
        (lambda x, ends: [tt.quantize(x, (1, 128)).scale, x[:4] + 1], 2),
        (lambda x, ends: [tt.quantize(x * 2, (1, 128)).scale, x * 2], 1),
        (lambda x, ends: [tt.quantize(x * 2, (1, 128)).scale, T(x * 2)], 2),  # one would spill
        (lambda x, ends: [tt.quantize(T(x.view(6, 8, 64), (1, 0, 2)).view(48, 64), (1, 128)).scale], 1),
        (lambda x, ends: [tt.quantize(x, "row", offsets=ends[1:]).scale_t], 3),
    ],
)
def test_other_sizes_and_layouts_take_as_few_kernels_as_they_can(function, kernels, device, launches):
    inputs = torch.randn(48, 64, device=device), torch.tensor([0, 9, 48], dtype=torch.int32, device=device)
    found = tt.fuse(function, strict=True)(*inputs)
    assert len(launches) == kernels
    torch.testing.assert_close(found, function(*inputs), rtol=0, atol=0)


def test_a_cell_that_another_argument_shares_is_raised_in_eagers_order(device):
    def function(x, cell, scale):
        return tt.cast_transpose(x, torch.float16, amax=cell)[0], x * scale

    x, cells = torch.randn(48, 64, device=device), torch.ones(2, 1, device=device)
    found = tt.fuse(function, strict=True)(x, cells[0], cells[0])
    torch.testing.assert_close(found, function(x, cells[1], cells[1]), rtol=0, atol=0)


def test_autograd_learns_that_a_cell_has_changed(device, launches):
    cell, weight = torch.ones(1, device=device), torch.ones(1, device=device, requires_grad=True)
    product = weight * cell
    tt.fuse(lambda x: tt.cast_transpose(x, FP8, amax=cell), strict=True)(torch.full((48, 64), 4.0, device=device))
    assert cell.item() == 4 and len(launches) == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_a_cast_to_fp8_keeps_eagers_bits_with_no_amax_too(dtype, device, launches):
    def function(x, bias):
        return tt.cast_transpose(x + bias, dtype, 2.0)

    x, bias = (torch.randn(shape, device=device).bfloat16() for shape in ((128, 128), (128,)))
    found = tt.fuse(function, strict=True)(x, bias)
    assert len(launches) == 1
    assert_identical(found[1], T(((x + bias).float() * 2).to(dtype)))
