"""Joins and pads under the flag, and results that overwrite their inputs."""

import random

import pytest
import torch
from definitions import P, define, nv_dtype, ops
from support import FIRST_SEED, T, assert_identical, random_bits
from torch.nn.functional import pad

import tma_transpose as tt
from tma_transpose.nvfuser.flag import _prepare
from tma_transpose.nvfuser.native import NVFUSER_DTYPES


def assert_one_kernel_with_windows(launches):
    assert len({plan.kernel for plan in launches}) == 1 and any(o.window for o in launches[0].problem.inputs)


@pytest.mark.parametrize("dtype", sorted(NVFUSER_DTYPES))
def test_parts_keep_the_bits_of_every_dtype(dtype, device, launches):
    x, y = (random_bits((64, 48), getattr(torch, dtype), device) for _ in range(2))
    (found,) = tt.schedule(define(lambda x, y: P(ops.cat([x, y, x], 0)), x, y), [x, y])(x, y)
    for piece, part in zip(found.chunk(3, 1), (x, y, x), strict=True):
        assert_identical(piece.contiguous(), T(part))
    assert_one_kernel_with_windows(launches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_a_pad_takes_its_value_on_each_call(dtype, device, launches):
    x = torch.randint(-3, 4, (72, 80), device=device).float()
    fd = define(lambda x, fill: P(ops.cast(ops.pad(x, [80, 0], fill), nv_dtype(dtype))), x, 1.0)
    kernel = tt.schedule(fd, [x, 1.0])
    for fill in (2.0, 0.0):
        assert_identical(*kernel(x, fill), T(pad(x, (80, 0), value=fill).to(dtype)))
    assert_one_kernel_with_windows(launches)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_join_that_is_added_in_place_needs_no_scratch(dim, device, launches, monkeypatch):
    x = torch.randn(64, 96, device=device)
    y = T(torch.cat([x, x], dim)).normal_()
    expected = y + torch.cat([x, -x], dim).T
    fd = define(lambda x, y: (ops.add(y, ops.permute(ops.cat([x, ops.neg(x)], dim), [1, 0])), y), x, y)
    kernel = tt.schedule(fd, [x, y])
    monkeypatch.setattr(kernel.prepare([x, y])[0], "new_result", None)
    kernel(x, y)
    assert_identical(y, expected)
    assert_one_kernel_with_windows(launches)


@pytest.mark.parametrize("params", [{}, {"method": "registers", "tile_size1": 128, "tile_size2": 128}], ids=str)
@pytest.mark.parametrize("is_joined", [False, True], ids=["two tensors", "two halves"])
def test_results_that_overwrite_each_others_inputs(is_joined, params, device, launches):
    """With tiles too large to load ahead, nvFuser stores one result before it loads for the other."""
    both, z = torch.randn(512, 256, device=device), torch.randn(256, 256, device=device)
    expected = torch.cat([both[256:] + z.T, both[:256] - z.T])

    def swapped(low, high, z):
        return ops.add(high, ops.permute(z, [1, 0])), ops.sub(low, ops.permute(z, [1, 0]))

    def halves(x, z):
        return ops.cat(swapped(ops.slice(x, [0, 0], [256, 256]), ops.slice(x, [256, 0], [512, 256]), z), 0), x

    def tensors(low, high, z):
        return list(zip(swapped(low, high, z), (low, high), strict=True))

    body, inputs = (halves, [both, z]) if is_joined else (tensors, [*both.chunk(2), z])
    tt.schedule(define(body, *inputs), inputs, tt.TransposeParams(**params))(*inputs)
    assert_identical(both, expected)
    assert [name == "tma_transpose_nvfuser" for name in launches.names] == [not is_joined]


def test_an_input_that_lies_in_the_last_part_is_read_before_it_is_overwritten(device, launches):
    y = torch.randn(192, 192, device=device)
    x = y[96:].view(192, 96)
    expected = T(torch.cat([-x, x], 1))
    fd = define(lambda x, y: (ops.permute(ops.cat([ops.neg(x), x], 1), [1, 0]), y), x, y)
    tt.schedule(fd, [x, y])(x, y)
    assert_identical(y, expected)
    assert_one_kernel_with_windows(launches)


@pytest.mark.parametrize(("shape", "kernel"), [((1, 96), "tiles"), ((64, 1), "tiles"), ((1, 1), "nvfuser")])
def test_results_that_share_only_a_broadcast_input(shape, kernel, device, flag, launches, caplog):
    caplog.set_level("INFO", "tma_transpose")
    x, y, b = (torch.randn(size, device=device) for size in ((64, 96), (64, 96), shape))
    body, expected = lambda x, y, b: [P(ops.mul(x, b)), P(ops.mul(y, b))], [T(x * b), T(y * b)]
    for pair in zip(flag(fd := define(body, x, y, b), x, y, b), expected, strict=True):
        assert_identical(*pair)
    tt.explain(fd, [x, y, b])  # it renders anew, whatever is cached
    assert ("nvFuser cannot lower it" in caplog.text) == (kernel == "tiles")
    assert launches.names == [f"tma_transpose_{kernel}"] and len(launches[0].problem.outputs) == 2


@pytest.mark.parametrize("shape", [(640, 512), (160, 128), (40, 32)], ids=str)
def test_the_flag_declines_scattered_loads_and_schedule_takes_them(shape, device, launches):
    x = torch.randn(shape, device=device)
    fd = define(lambda x: P(ops.reshape(ops.permute(x, [1, 0]), list(shape))), x)
    assert "own kernel is faster" in tt.explain(fd, [x]).reason
    with pytest.raises(tt.Unsupported, match="own kernel is faster"):
        _prepare(fd, [x], None, (), ())
    assert_identical(*tt.schedule(fd, [x])(x), T(x.T.reshape(shape)))
    assert_one_kernel_with_windows(launches)


@pytest.mark.parametrize(("matrices", "is_declined"), [(100, True), (200, True), (2000, False)])
def test_it_declines_a_small_batch_of_tiny_padded_matrices(matrices, is_declined):
    x = torch.empty(matrices, 7, 7, dtype=torch.float16)
    found = tt.explain(define(lambda x: P(ops.pad(x, [1, 1, 1, 1]), [0, 2, 1]), x), [x])
    assert ("too small to fill a block" in str(found.reason)) == is_declined


def random_join(generator, device):
    """The fusion, its inputs, and eager's result. Parts repeat and lie in either order; some inputs are broadcast."""
    dims = generator.choice([[1, 0], [1, 0], [0, 2, 1], [2, 1, 0], [2, 0, 1], [1, 2, 0]])
    rank, dtype = len(dims), generator.choice([torch.float32, torch.float64, torch.bfloat16])
    shape = [generator.choice([8, 12, 16, 33, 40, 64, 136][: 11 - 2 * rank]) for _ in dims]
    x, y = (torch.randint(1, 9, shape, device=device).to(dtype) for _ in range(2))
    y = generator.choice([y, y, torch.empty_permuted(shape, dims).to(y).copy_(y), y[:1].expand(shape)])
    dim, choices = generator.randrange(rank), [0, *generator.choices(range(4), k=generator.randint(1, 3))]

    sizes = [1 if axis == dim else generator.choice([1, size]) for axis, size in enumerate(shape)]
    factor = torch.randint(1, 3, sizes, device=device).to(dtype)

    def body(x, y, factor):
        parts = x, y, *(ops.cast(value, nv_dtype(dtype)) for value in (ops.neg(x), ops.mul(x, y)))
        product = ops.mul(ops.cat([parts[choice] for choice in choices], dim), factor)
        return P(ops.cast(product, nv_dtype(dtype)), dims)

    expected = torch.cat([(x, y, -x, x * y)[choice] for choice in choices], dim)
    return define(body, x, y, factor), [x, y, factor], (expected * factor).permute(dims).contiguous()


@pytest.mark.parametrize("part", range(4))
def test_random_joins(part, device, launches):
    count = 25 if device == "cuda" else 6
    for seed in range(FIRST_SEED + part * count, FIRST_SEED + (part + 1) * count):
        fd, inputs, expected = random_join(random.Random(seed), device)
        assert_identical(*tt.schedule(fd, inputs)(*inputs), expected)
    assert len(launches) == count and any(o.window for plan in launches for o in plan.problem.inputs)
