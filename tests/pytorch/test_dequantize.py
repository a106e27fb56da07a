"""`dequantize`, bit for bit against one product for each element."""

import pytest
import torch
from quantizing import BLOCKS, assert_same, awkward, reference
from support import FP8, assert_identical

import tma_transpose as tt

each_block = pytest.mark.parametrize("block", BLOCKS, ids=str)


def by_indices(data, scale, block, dtype=torch.bfloat16):
    extents = {"tensor": data.shape[-2:], "row": (1, data.shape[-1])}.get(block, block)
    rows, columns = (torch.arange(size) // extent for size, extent in zip(data.shape[-2:], extents, strict=True))
    product = data.cpu().float() * scale.cpu().float()[..., rows[:, None], columns]
    return product.to(dtype).contiguous().to(data.device)


@each_block
@pytest.mark.parametrize(("shape", "dtype"), [((256, 384), torch.bfloat16), ((2, 131, 300), torch.float32)], ids=str)
def test_both_layouts_of_each_block(block, shape, dtype, device, launches):
    q = tt.quantize(awkward(shape, torch.bfloat16, device, finite=True), block)
    launches.clear()
    for data, scale in (q[:2], q[2:]):
        assert_identical(tt.dequantize(data, scale, block, dtype), by_indices(data, scale, block, dtype))
    assert len(launches) == 2


@each_block
def test_pytorch_computes_the_same(block, launches):
    q = tt.quantize(awkward((2, 131, 300), torch.float32, finite=True), block, torch.float8_e5m2)
    assert_identical(tt.dequantize(*q[2:], block, torch.float16), by_indices(*q[2:], block, torch.float16))
    assert tt.dequantize(*tt.quantize(torch.ones(0, 130), block)[:2], block).shape == (0, 130) and not launches


def test_every_byte_in_either_order_of_axes(device, launches):
    data = torch.arange(256 * 136, device=device).to(torch.uint8).view(FP8).view(136, 256)
    scale = torch.rand(2, 2, device=device)
    for one in (data, data.T):
        found = tt.dequantize(one, scale, (128, 128), torch.float32)
        assert_identical(found.nan_to_num(7), by_indices(one, scale, (128, 128), torch.float32).nan_to_num(7))
    assert len(launches) == 2


def test_swizzled_scales(device, launches):
    x = awkward((2, 200, 170), torch.bfloat16, device, finite=True)
    swizzled, plain = tt.quantize(x, (1, 32), swizzle=True), tt.quantize(x, (1, 32))
    assert_identical(tt.dequantize(*swizzled[:2], (1, 32)), by_indices(*plain[:2], (1, 32)))
    assert len(launches) == 3


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, 32)], ids=str)
@pytest.mark.parametrize("shape", [(256, 384), (200, 328)], ids=str)
def test_rows_become_columns_in_one_kernel(block, shape, device, launches):
    def turned(data, scale):
        return tt.quantize(tt.dequantize(data, scale, block), (1, 128), layouts="transposed")

    q = tt.quantize(awkward(shape, torch.bfloat16, device, finite=True).clamp(-1e9, 1e9), block)
    launches.clear()
    expected = reference(by_indices(*q[:2], block), (1, 128), layouts="transposed")
    assert_same(tt.fuse(turned, strict=True)(*q[:2]), expected)
    assert launches.names == ["tma_transpose_quantize"]


def test_it_compiles_whole_with_changing_lengths():
    compiled = torch.compile(tt.dequantize, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (130, 300):
        q = tt.quantize(torch.randn(rows, 200), (1, 128))
        assert_identical(compiled(*q[2:], (1, 128)), by_indices(*q[2:], (1, 128)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": torch.zeros(4, 256)}, "data must be dense fp8"),
        ({"scale": torch.ones(2, 4)}, r"scale has shape \(2, 4\).*needs \(4, 2\)"),
        ({"scale": torch.ones(4, 2, dtype=torch.uint8)}, "scale must be floating-point"),
        ({"scale": torch.ones(4, 2, device="meta")}, "on meta"),
        ({"block": 128}, "block=128"),
        ({"dtype": torch.int8}, "dtype=torch.int8"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        tt.dequantize(**{"data": torch.zeros(4, 256).to(FP8), "scale": torch.ones(4, 2), "block": (1, 128)} | change)
