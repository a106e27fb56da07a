"""Pads, joins, rolls and steps have eager's values and strides in every kernel, and a join computes only one part."""

import math
import os
import random
from dataclasses import replace

import pytest
import torch
from quantizing import assert_same, reference
from support import FIRST_SEED, FP8, Guarded, T, assert_identical, meta, plan_of
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.perf.drawn_jobs import draw_job, job_of
from tma_transpose.planner import make_plan
from tma_transpose.planning.division import needs_fill
from tma_transpose.runtime.binaries import has_spills

RUNS = tt.TransposeParams(method="runs")
GPU_JOBS = int(os.environ.get("TMA_TRANSPOSE_TEST_JOBS", "400"))


def rope(x):
    x, angles = x.transpose(1, 2), x[0, :, 0]
    low, high = x.chunk(2, -1)
    return (x * angles + torch.cat([-high, low], -1) * angles.abs()).contiguous()


def rope_by_halves(x):
    low, high = x.chunk(2, -1)
    return torch.cat([low * 2 - high, high * 2 + low], -1)


def two_steps(x):
    return torch.stack([x[..., 0::2] - x[..., 1::2], x[..., 1::2] * 2], -1).flatten(-2)


# Each with how many parts it has.
JOINS = {
    "rope": (rope, 2),
    "rope by halves": (rope_by_halves, 2),
    "a transpose of four parts": (lambda x: T(torch.cat([x, -x, x + 1, x * 2], 3)), 4),
    "a stack": (lambda x: torch.stack(x.unbind(2)), 3),
    "parts in two layouts": (lambda x: torch.cat([x[0, :, 0, :16], x[1, :, 0, :16].T], 1), 2),
    "rows that end off a vector": (lambda x: T(torch.cat([x[0, :10, 0], x[1, :10, 0]])), 2),
    "a pad": (lambda x: F.pad(x, (64, 0), value=3), 1),
    "a padded join": (lambda x: F.pad(torch.cat([x, -x], 2), (1, 2, 0, 1)), 2),
    "unequal parts": (lambda x: torch.cat([x, x[..., :47], x[..., 5:6] * 2], -1), 3),
    "interleaved parts": (two_steps, 2),
    "joins along two axes": (lambda x: torch.cat([torch.cat([x, -x], 1), torch.cat([x * 2, x], 1)], 3), 4),
    "a sum of like joins": (lambda x: torch.cat([x, -x], 1) + torch.cat([x * 2, x], 1), 2),
    "a join beside a whole tensor": (lambda x: T(torch.cat([x[:, 5:], x[:, :5] + 1], 1)) + x.view(2, 16, 64, 3), 2),
}


def small_integers(shape, dtype, device):
    return torch.randint(1, 6, shape, device=device).to(dtype)


@pytest.mark.parametrize("method", ["runs", "registers"])
@pytest.mark.parametrize("name", JOINS)
def test_a_join_is_one_kernel(name, method, device, launches):
    function, parts = JOINS[name]
    x = small_integers((2, 16, 3, 64), torch.bfloat16, device)
    assert_identical(tt.fuse(function, tt.TransposeParams(method=method), strict=True)(x), function(x))
    (plan,) = launches
    assert plan.params.method == method and (method != "runs" or len(plan.kernel.fill.parts) == parts)


def test_joins_side_by_side_do_not_multiply_without_end(device, launches):
    def function(x):
        return sum(torch.cat([x[:, cut:], -x[:, :cut]], 1) for cut in range(1, 9))

    x = small_integers((24, 40), torch.float32, device)
    assert_identical(tt.fuse(function, RUNS, strict=True)(x), function(x))
    assert 8 < len(launches[0].kernel.fill.parts) < 20


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.pad(x, (0, 1, 0, 1)).mT.contiguous(), (150_000, 3, 3)),
        (lambda x: torch.cat([x[..., ::2, ::2], -x[..., ::2, ::2]], 1), (64, 256, 7, 7)),
        (lambda x: T(x.flip(1)), (150_000, 3, 3)),
        (lambda x: T(x[..., ::2]), (150_000, 3, 6)),
    ],
)
def test_tiny_matrices_share_a_block(function, shape):
    plan = plan_of(function, [meta(*shape, dtype=torch.half)])
    assert plan.params.method == "runs" and math.prod(plan.kernel.tile) >= 256


PIXELS = {
    "every other": (lambda x: T(x[:, :, 1::2] * 2, (0, 2, 3, 1)), 3),
    "without alpha": (lambda x: T(x[..., :3], (0, 3, 1, 2)), 4),
    "beside a whole tensor": (lambda x: T(x[:, :, ::2] + x[:, :, :24].contiguous(), (0, 2, 3, 1)), 3),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.half, torch.float32], ids=str)
@pytest.mark.parametrize("name", PIXELS)
def test_pieces_shorter_than_a_vector_are_filled(name, dtype, device, launches):
    function, channels = PIXELS[name]
    x = small_integers((3, 37, 48, channels), dtype, device)
    assert_identical(tt.fuse(function, RUNS, strict=True)(x), function(x))
    assert launches[0].kernel.fill and plan_of(function, [meta(900, 200, 48, channels, dtype=dtype)]).kernel.fill


@pytest.mark.parametrize(("widths", "chunk"), [((128, 51, 77), 2), ((128, 48, 80), 16), ((256, 5), 16)])
def test_a_join_whose_parts_have_no_vectors_takes_a_narrow_chunk(widths, chunk, device, launches):
    def function(*parts):
        return T(torch.cat(parts, 3), (0, 3, 1, 2))

    params = plan_of(function, [meta(100, 40, 56, width, dtype=torch.uint8) for width in widths], method="runs").params
    parts = [small_integers((2, 40, 56, width), torch.uint8, device) for width in widths]
    assert_identical(tt.fuse(function, params, strict=True)(*parts), function(*parts))
    assert params.elements_per_chunk == launches[0].kernel.fill.chunk == chunk


def reshaped_between(x):
    return T(x.T.reshape(x.shape))


@pytest.mark.parametrize(
    ("function", "shape", "kernels"),
    [
        (reshaped_between, (1280, 1024), 2),
        (reshaped_between, (160, 128), 1),
        (reshaped_between, (2048, 1024), 1),
        (lambda x: x.T.reshape(x.shape) * 2, (1280, 1024), 1),
        (lambda x: T(x[:, ::16].roll(3, 1)), (640, 4096), 1),
    ],
    ids=["scattered", "small", "comes to strides", "one transpose", "sparse"],
)
def test_scattered_loads_take_two_kernels(function, shape, kernels, device, launches):
    x = torch.randn(shape, device=device).bfloat16()
    assert_identical(tt.fuse(function, strict=True)(x), function(x))
    assert len(launches) == len(tt.explain(function, [x]).kernels) == kernels


def test_so_do_those_of_wide_elements_that_do_not_fit_in_l2():
    assert len(tt.explain(reshaped_between, [torch.empty(5120, 4096, device="meta")]).kernels) == 2


@pytest.mark.parametrize("shape", [(67, 131), (3, 33, 45)])
def test_the_run_kernel_takes_an_amax(shape, device, launches):
    x, amax = torch.randn(shape, device=device).bfloat16(), torch.zeros((), device=device)
    x[..., -1, -1] = -9
    cast = tt.fuse(lambda x, amax: tt.cast_transpose(x, FP8, 2.0, amax=amax), RUNS, strict=True)(x, amax)
    expected = (x.float() * 2).to(FP8)
    assert_identical(cast[0], expected)
    assert_identical(cast[1], T(expected))
    assert amax == 9 and [plan.params.method for plan in launches] == ["runs"]


def swiglu_gradient(x, y):
    gate, up = x.chunk(2, -1)
    return torch.cat([y[:, :72] * up, y[:, 72:] * gate.relu()], -1)


BEFORE_QUANTIZE = {
    "a stack": (lambda x, y: torch.stack([x, y, -x, x * y]), 4),
    "a join of columns": (swiglu_gradient, 2),
    "a join of rows": (lambda x, y: torch.cat([x[:48], y[:16] * 2, x[3:8]]), 3),
    "heads": (lambda x, y: torch.cat([rope_by_halves(x.view(-1, 9, 16)).flatten(1), y], 1), 3),
}


@pytest.mark.parametrize("name", BEFORE_QUANTIZE)
def test_quantize_loads_only_the_part_that_it_is_in(name, device, launches):
    (before, parts), inputs = BEFORE_QUANTIZE[name], torch.randn(2, 136, 144, device=device).bfloat16()
    found, kept = tt.fuse(lambda x, y: (tt.quantize(z := before(x, y), (1, 128)), z), strict=True)(*inputs)
    assert_same(found, reference(before(*inputs), (1, 128)))
    assert torch.equal(kept, before(*inputs)) and launches.names == ["tma_transpose_quantize"]
    assert len(launches[0].kernel.parts) == parts


@pytest.mark.parametrize("width", [128, 64], ids=["whole warps", "narrow warps"])
def test_a_heavy_join_loads_its_rows_in_batches(width, device, launches):
    def before(x, y, z):
        return torch.cat([torch.cat([x * y + z, x - y * z], 1), torch.cat([x * z - y, x + y + z], 1)[:37]])

    inputs = torch.randn(3, 141, width, device=device).bfloat16()
    assert_same(
        tt.fuse(lambda *xs: tt.quantize(before(*xs), (1, 128)), strict=True)(*inputs),
        reference(before(*inputs), (1, 128)),
    )
    (plan,) = launches
    assert plan.kernel.rows_at_once < 8 and plan.kernel.has_narrow_warps == (width == 64)


def test_a_kernel_that_spills_is_never_chosen():
    """The plan that the estimate allows spills, and so one with more registers is taken."""

    def function(*xs):
        return tt.quantize(sum(x.double().exp() * x for x in xs).bfloat16(), (1, 128))

    inputs = [meta(1024, 1024, dtype=torch.bfloat16) for _ in range(2)]
    first, found = plan_of(function, inputs), tt.explain(function, inputs)
    assert has_spills(first) and not has_spills(found.plan) and len(found.kernels) == 1


def test_a_tile_shrinks_until_its_kernel_does_not_spill():
    function, others = job_of("join:0:2:1:2+flip:3+residual")
    inputs = [meta(*shape, dtype=torch.uint8) for shape in [(2, 12, 4, 5), *others(meta(2, 12, 4, 5))]]
    first = plan_of(run := lambda *xs: function(lambda x: x.contiguous(), *xs)[0], inputs)
    found = tt.explain(run, inputs)
    assert has_spills(first) and len(found.kernels) == 1 and not has_spills(found.plan)


@pytest.mark.parametrize("seed", range(20))
def test_the_last_plan_before_a_refusal_has_one_chunk_for_each_thread(seed):
    shape = (any_shape, shape_with_short_rows)[seed % 2]((generator := random.Random(seed)).choice)
    _, dims, dtype, op = draw_job(generator, shape)
    (function, others), offered = job_of(op), []
    inputs = [meta(*own, dtype=getattr(torch, dtype)) for own in [shape, *others(meta(*shape))]]
    first = plan_of(lambda *xs: function(lambda x: T(x, dims), *xs)[0], inputs)
    with pytest.raises(tt.Unsupported, match="would spill registers"):
        make_plan(first.problem, first.gpu, spills=lambda plan: offered.append(plan) is None)
    assert offered[-1].params.chunks_per_thread == 1


@pytest.mark.parametrize(("parts", "kernels"), [(2, 1), (6, 2)])
def test_a_join_that_would_spill_is_made_before_quantize(parts, kernels, device, launches):
    inputs = [torch.randn(40, 27 + place, device=device).bfloat16() for place in range(parts)]
    found = tt.fuse(lambda *xs: tt.quantize(torch.cat(xs, 1), (1, 128)), strict=True)(*inputs)
    assert_same(found, reference(torch.cat(inputs, 1), (1, 128)))
    assert len(launches) == kernels


SHIFTED = {
    "a border": lambda x: F.pad(x, (1, 1, 1, 1), value=7),
    "an end": lambda x: F.pad(x, (0, 3)),
    "a start, widened": lambda x: F.pad(x, (7, 0)).double(),
    "a token": lambda x: torch.cat([x[..., :1] * 2, x], -1) + x[0, 0, 0],
    "parts on both sides": lambda x: torch.cat([x[..., :5], x, x[..., 3:9]], -1),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("tile", [16, 256])
@pytest.mark.parametrize("name", SHIFTED)
def test_a_pad_leaves_the_loads_their_vectors(name, tile, dtype, device, launches):
    def function(x):
        return T(SHIFTED[name](x))

    x = Guarded((2, 21, 48), dtype, device).tensor.copy_(small_integers((2, 21, 48), dtype, device))
    assert_identical(tt.fuse(function, replace(RUNS, tile_size2=tile), strict=True)(x), function(x))
    assert max(move.vector * move.itemsize for _, move in launches[0].kernel.fill.moves) == 16


@pytest.mark.parametrize(("width", "vector"), [(64, 4), (63, 1)])
def test_stepped_slices_take_vectors_only_where_the_tensor_has_all_of_them(width, vector, device, launches):
    def function(x):
        return T(torch.cat([x[:, 0::2], x[:, 1::2]] if width % 2 == 0 else [x[:, 0::2]] * 2))

    x = Guarded((24, width), torch.bfloat16, device, (64, 1)).tensor.copy_(
        small_integers((24, width), torch.half, device)
    )
    assert_identical(tt.fuse(function, RUNS, strict=True)(x), function(x))
    assert {move.vector for _, move in launches[0].kernel.fill.moves if move.role == "values"} == {vector}


# Of images with their channels last. Each with the bytes in a load of uint8.
IMAGES = {
    "two batches": (lambda x, _: torch.cat([x, -x[1:]]), 16),
    "a stack": (lambda x, _: torch.stack([x[2], x[0], x[1]]), 16),
    "a long stack": (lambda x, _: torch.stack([x[n % 3] for n in range(12)]), 16),
    "chosen images": (lambda x, index: x[index], 16),
    "borders above and below": (lambda x, _: F.pad(x, (0, 0, 0, 0, 1, 2), value=7), 16),
    "borders at the sides": (lambda x, _: F.pad(x, (0, 0, 4, 8), value=7), 4),
    "a border of one": (lambda x, _: F.pad(x, (0, 0, 1, 1), value=7), 1),
    "repeated edges": (lambda x, _: F.pad(x, (0, 0, 16, 16), mode="replicate"), 1),
    "side by side": (lambda x, _: torch.cat([x, -x], 2), 16),
    "upside down": (lambda x, _: x.flip(1), 16),
    "all backwards": (lambda x, _: x.flip(1, 2, 3), 16),
    "a mirror image": (lambda x, _: x.flip(2), 1),
    "a flipped border": (lambda x, _: F.pad(x.flip(1, 2, 3), (0, 0, 8, 0), value=7).flip(1, 2, 3), 8),
    "a roll": (lambda x, _: x.roll((5, 16), (1, 2)), 16),
    "a difference of frames": (lambda x, _: x[1:] - x[:-1], 16),
}


@pytest.mark.parametrize("tile", [64, 2048])
@pytest.mark.parametrize("name", IMAGES)
def test_three_channels_are_loaded_as_vectors_across_pixels(name, tile, device, launches):
    def function(x, index):
        return T(IMAGES[name][0](x, index), (0, 3, 1, 2))

    x = Guarded((3, 7, 48, 3), torch.uint8, device).tensor.random_(256)
    index = torch.tensor([2, 0, -1, 1], device=device)
    params = replace(RUNS, tile_size1=tile, tile_size2=tile, elements_per_chunk=16)
    assert_identical(tt.fuse(function, params, strict=True)(x, index), function(x, index))
    assert {move.vector for _, move in launches[0].kernel.fill.moves if move.role == "values"} == {IMAGES[name][1]}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32])
def test_the_scheduler_chooses_those_vectors(dtype):
    batches = [meta(count, 224, 224, 3, dtype=dtype) for count in (100, 28)]
    fill = plan_of(lambda *parts: T(torch.cat(parts), (0, 3, 1, 2)), batches).kernel.fill
    assert min(move.vector for _, move in fill.moves if move.role == "values") >= 4


@pytest.mark.parametrize("rows", [40, 200])
def test_an_amax_over_folded_axes_sees_nothing_past_the_end(rows, device, launches):
    def function(x, amax):
        return tt.cast_transpose(x, FP8, amax=amax)

    whole = torch.randn(rows + 64, 3, device=device).bfloat16()
    whole[rows:] = 400
    x, amax = whole[:rows], torch.zeros((), device=device)
    params = replace(RUNS, tile_size1=64, tile_size2=64, elements_per_chunk=8)
    plain, transposed = tt.fuse(function, params, strict=True)(x, amax)
    assert_identical(plain, x.to(FP8))
    assert_identical(transposed, T(x.to(FP8)))
    assert amax == x.abs().max() and len(launches[0].kernel.fill.folded) == 2


def test_a_backward_pass_folds_too(device, launches):
    def function(x):
        return T(x[1:].flip(0), (0, 2, 3, 1))

    x = small_integers((301, 3, 64, 64), torch.half, device).requires_grad_()
    gradient = torch.randn(300, 64, 64, 3, device=device).half()
    (found,) = torch.autograd.grad(tt.fuse(function, strict=True)(x), x, gradient)
    assert torch.equal(found, torch.autograd.grad(function(x), x, gradient)[0])
    assert len(launches) == 2 and len(launches[1].kernel.fill.folded) == 2


def test_folded_axes_follow_changing_sizes(device, launches):
    def function(x, y):
        return T(F.pad(torch.cat([x, y]), (0, 0, 0, 0, 1, 1)), (0, 3, 1, 2))

    fused = tt.fuse(function, replace(RUNS, tile_size1=128, tile_size2=128, elements_per_chunk=8), strict=True)
    for count, height, width in [
        *((n, 20, 16) for n in (5, 6, 7, 9)),
        (5, 21, 16),
        (5, 22, 16),
        (5, 22, 17),
        (6, 23, 18),
    ]:
        x, y = (small_integers((n, height, width, 3), torch.half, device) for n in (count, 2))
        assert_identical(fused(x, y), function(x, y))
    assert len(launches) == 8 and {len(plan.kernel.fill.folded) for plan in launches} == {1, 2}


def any_shape(pick):
    rank = pick([2, 3, 3, 4])
    return [pick([2, 3, 4, 7, 8, 16, 24, 33, 64, 75, 160][: 17 - 3 * rank]) for _ in range(rank)]


def shape_with_short_rows(pick):
    return [pick([2, 3, 5]), pick([3, 4, 8, 12]), pick([2, 4, 8, 16, 20, 48, 72]), pick([2, 3, 3, 5, 6])]


def check_drawn_job(seed, device, launches, draw_shape):
    """With any method and any sub-tile, on inputs that lie amid poison. Returns the plan."""
    shape = draw_shape(pick := (generator := random.Random(seed)).choice)
    _, dims, dtype, op = draw_job(generator, shape)
    (function, others), dtype = job_of(op), getattr(torch, dtype)
    shapes = [shape, *others(meta(*shape))]
    inputs = [Guarded(own, dtype, device, offset=pick([0, 0, 0, 1, 4])).tensor for own in shapes]
    for x in inputs:
        x.copy_(torch.randint(0, 40, x.shape))
    tiles = {"tile_size1": pick([8, 32, 64]), "tile_size2": pick([8, 32, 64])}
    sub_tile = {"elements_per_chunk": pick([1, 2, 4, 8]), "chunks_per_thread": pick([1, 3, 8])}
    params = pick([None, RUNS, replace(RUNS, **tiles), replace(RUNS, **tiles)])

    def run(*tensors):
        return function(lambda x: T(x, dims), *tensors)[0]

    if params and needs_fill(plan_of(run, inputs).problem) and generator.random() < 0.5:
        params = replace(params, **sub_tile)
    print(seed, shape, dims, dtype, op, params)
    launches.clear()
    assert_identical(tt.fuse(run, params, strict=True)(*inputs), run(*inputs))
    (plan,) = launches
    return plan


@pytest.mark.long
@pytest.mark.parametrize("part", range(6))
def test_drawn_jobs(part, device, launches):
    count, draw_shape = GPU_JOBS // 4 if device == "cuda" else 25, any_shape if part < 4 else shape_with_short_rows
    seeds = range(FIRST_SEED + part * count, FIRST_SEED + (part + 1) * count)
    kernels = [check_drawn_job(seed, device, launches, draw_shape).kernel for seed in seeds]
    fills = [kernel.fill for kernel in kernels if getattr(kernel, "fill", None)]
    assert len(fills) >= count // 3 and (part < 4 or any(len(fill.folded) > 1 for fill in fills))


def random_join(generator):
    """Its parts lie in any order, and it is reshaped, permuted or added to afterwards."""
    rank = generator.randint(1, 4)
    shape = [generator.choice([2, 3, 5, 8, 12, 16, 33, 64][: 12 - 2 * rank]) for _ in range(rank)]
    join, dim, count = generator.choice([torch.cat, torch.stack]), generator.randrange(rank), generator.randint(2, 5)
    orders = [generator.sample(range(rank), rank) for _ in range(generator.randint(1, 2))]
    ending, seed = generator.choice(["as it is", "flat", "permuted", "added to"]), generator.random()
    dims = random.Random(seed).sample(range(axes := rank + (join is torch.stack)), axes)

    def inputs(dtype, device):
        layouts = (generator.choice(orders) for _ in range(count))
        empty = (torch.empty_permuted(shape, order, dtype=dtype, device=device) for order in layouts)
        return [x.copy_(small_integers(shape, dtype, device)) for x in empty]

    def function(*parts):
        joined = join([parts[0] * parts[1], *parts[1:]], dim)
        if ending == "as it is":
            return joined
        permuted = joined.permute(dims)
        if ending == "added to":
            return permuted + parts[0].flatten()[0]
        return permuted.flatten() if ending == "flat" else permuted.contiguous()

    return function, inputs


@pytest.mark.long
@pytest.mark.parametrize("part", range(2))
def test_random_joins(part, device, launches):
    count = 200 if device == "cuda" else 25
    for seed in range(FIRST_SEED + part * count, FIRST_SEED + (part + 1) * count):
        function, inputs = random_join(generator := random.Random(seed))
        tensors = inputs(generator.choice([torch.uint8, torch.bfloat16, torch.float32, torch.float64]), device)
        assert_identical(tt.fuse(function, RUNS if seed % 2 else None, strict=True)(*tensors), function(*tensors))
    assert sum(bool(getattr(plan.kernel, "fill", None)) for plan in launches) >= count // 4


@pytest.mark.parametrize("method", ["tma", "registers", "runs"])
@pytest.mark.parametrize(("value", "masks"), [(0, 0), (0.0, 0), (-0.0, 2), (1.5, 2)])
def test_only_a_pad_of_zeros_needs_no_mask(value, masks, method, device, launches):
    def function(x):
        return T(F.pad(F.pad(x, (3, 1), value=value).roll(5, 0), (0, 0, 2, 6), value=value) * 2)

    x = torch.randn(40, 48, dtype=torch.float16, device=device)
    assert_identical(tt.fuse(function, tt.TransposeParams(method=method), strict=True)(x), function(x))
    (plan,) = launches
    assert sum(operand.role == "mask" for operand in plan.problem.inputs) == masks


@pytest.mark.parametrize(
    ("dtype", "step"), [(torch.uint8, 2), (torch.uint8, 4), (torch.float16, 2), (torch.float16, 4), (torch.float32, 2)]
)
def test_every_phase_of_a_stepped_slice_is_picked_from_vectors(dtype, step, device, launches):
    def function(x):
        return T(torch.cat([x[:, first::step] for first in range(step)]))

    x = torch.randint(256, (32, 128), device=device).to(dtype)
    assert_identical(tt.fuse(function, tt.TransposeParams(method="runs"), strict=True)(x), function(x))
    moves = [move for _, move in launches[0].kernel.fill.moves if move.role == "values"]
    assert sorted((move.spacing, move.phase) for move in moves) == [(step, first) for first in range(step)]
