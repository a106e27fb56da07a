"""The flag on fusions with `segment_set`, slices, pads, joins, reshapes and an amax."""

import random
from math import prod

import pytest
import torch
from definitions import P, define, dense, nv_dtype, ops
from support import FP8, T, assert_identical, meta, random_bits
from torch.nn.functional import pad

import tma_transpose as tt
from tma_transpose.errors import InputMismatch
from tma_transpose.nvfuser.native import NVFUSER_DTYPES, nv

FLOAT, HALF = nv_dtype(torch.float32), nv_dtype(torch.float16)


def swapped(x):
    return ops.permute(x, [1, 0])


def rectified(x):
    return ops.where(ops.gt(x, 0.0), x, 0.0)


def rotated(x):
    return ops.cat([ops.neg(ops.slice(x, [0, 48], [80, 96])), ops.slice(x, [0, 0], [80, 48])], 1)


def amax(x, **keywords):
    return ops.max(ops.abs(x), list(range(x.ndim)), **keywords)


def to_fp8(x):
    return ops.cast(ops.clamp(ops.mul(x, 64.0), -448.0, 448.0), nv_dtype(FP8))


# Of two 80 x 96 inputs: the fusion, eager's function, and whose kernel runs.
FORMS = {
    "segment_set at the end": (
        lambda x, y: ops.segment_set(rectified(swapped(ops.add(x, y)))),
        lambda x, y: [T((x + y).relu())],
        "nvfuser",
    ),
    "segment_set in the middle": (lambda x, y: P(ops.segment_set(ops.neg(x))), lambda x, y: [T(-x)], "nvfuser"),
    "slice": (lambda x, y: P(ops.slice(x, [8, 32], [72, 96])), lambda x, y: [T(x[8:72, 32:])], "nvfuser"),
    "slice of a result": (
        lambda x, y: dense(ops.slice(swapped(ops.add(x, y)), [16, 4], [80, 1000])),
        lambda x, y: [T((x + y)[4:, 16:80])],
        "nvfuser",
    ),
    "halves": (
        lambda x, y: P(ops.mul(ops.slice(x, [0, 0], [80, 48]), ops.slice(x, [0, 48], [80, 96]))),
        lambda x, y: [T(x[:, :48] * x[:, 48:])],
        "nvfuser",
    ),
    "pad": (lambda x, y: P(ops.pad(x, [0, 0, 0, 48])), lambda x, y: [T(pad(x, (0, 0, 0, 48)))], "tiles"),
    "pad with a value, and crop": (
        lambda x, y: P(ops.pad(ops.neg(x), [4, -8, -3, 7], 2.5)),
        lambda x, y: [T(pad(-x, (4, -8, -3, 7), value=2.5))],
        "tiles",
    ),
    "cat": (lambda x, y: P(ops.cat([x, y, x], 0)), lambda x, y: [T(torch.cat([x, y, x]))], "tiles"),
    "cat of unequal parts": (
        lambda x, y: P(ops.cat([x, ops.slice(y, [0, 0], [48, 96])], 0)),
        lambda x, y: [T(torch.cat([x, y[:48]]))],
        "tiles",
    ),
    "cat with a broadcast part": (
        lambda x, y: P(ops.cat([x, ops.broadcast_in_dim(ops.slice(y, [0, 0], [1, 1]), [80, 96], [0, 1])], 1)),
        lambda x, y: [T(torch.cat([x, y[:1, :1].expand(80, 96)], 1))],
        "tiles",
    ),
    "pad as long as its tensor": (
        lambda x, y: P(ops.pad(x, [96, 0], 2.5)),
        lambda x, y: [T(pad(x, (96, 0), value=2.5))],
        "tiles",
    ),
    "cat with a part that only moves": (
        lambda x, y: dense(ops.cat([swapped(ops.reshape(x, [96, 80])), y], 0)),
        lambda x, y: [torch.cat([x.view(96, 80).T, y])],
        "tiles",
    ),
    "cat of slices": (
        lambda x, y: P(ops.add(rotated(x), y)),
        lambda x, y: [T(torch.cat([-x[:, 48:], x[:, :48]], 1) + y)],
        "tiles",
    ),
    "reshape to a size that is left out": (
        lambda x, y: P(ops.reshape(x, [-1, 32])),
        lambda x, y: [T(x.view(-1, 32))],
        "nvfuser",
    ),
    "reshape to the sizes of another tensor": (
        lambda x, y: P(ops.reshape(x, ops.shape(swapped(y)))),
        lambda x, y: [T(x.reshape(y.T.shape))],
        "nvfuser",
    ),
    "cast with an amax": (
        lambda x, y: [q := to_fp8(x), P(q), amax(x)],
        lambda x, y: [q := (x * 64).clamp(-448, 448).to(FP8), T(q), x.abs().max()],
        "tiles",
    ),
    "an amax that is cast, before and after": (
        lambda x, y: [P(x), ops.cast(ops.max(ops.cast(ops.abs(x), HALF), [0, 1]), FLOAT), ops.cast(amax(y), HALF)],
        lambda x, y: [T(x), x.abs().half().max().float(), y.abs().max().half()],
        "tiles",
    ),
    "amaxes first, one with its axes kept": (
        lambda x, y: [amax(y, keepdim=True), amax(swapped(ops.add(x, y))), P(x)],
        lambda x, y: [y.abs().amax((0, 1), keepdim=True), (x + y).abs().max(), T(x)],
        "tiles",
    ),
}


def assert_all_identical(found, expected):
    for pair in zip(found, expected, strict=True):
        assert_identical(*pair)


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_one_launch(name, device, flag, launches):
    body, function, kernel = FORMS[name]
    inputs = list(torch.randn(2, 80, 96, device=device))
    fd = define(body, *inputs)
    assert_all_identical(flag(fd, *inputs), function(*inputs))
    assert launches.names == [f"tma_transpose_{kernel}"] == [tt.explain(fd, inputs).kernel_name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMS)
def test_values_and_strides_are_stock_nvfusers(name, flag, launches):
    inputs = list(torch.randn(2, 80, 96, device="cuda"))
    fd = define(FORMS[name][0], *inputs)
    assert_all_identical(flag(fd, *inputs), fd.execute(inputs))
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", sorted(NVFUSER_DTYPES))
def test_joins_keep_the_bits_of_every_dtype(dtype, device):
    x, y = (random_bits((rows, 48), getattr(torch, dtype), device) for rows in (40, 24))
    (found,) = tt.schedule(define(lambda x, y: P(ops.cat([x, y], 0)), x, y), [x, y])(x, y)
    assert_identical(found[:, :40].contiguous(), T(x))
    assert_identical(found[:, 40:].contiguous(), T(y))


def test_bounds_and_a_fill_that_are_arguments(device):
    x = torch.randn(80, 96, device=device)
    fd = define(
        lambda x, stop, rows, fill: P(ops.pad(ops.slice(x, [0, 0], [80, stop]), [0, 0, 0, rows], fill)), x, 1, 1, 1.0
    )
    kernel = tt.schedule(fd, [x, 64, 16, 1.0])
    for stop, rows, fill in ((64, 16, 1.0), (64, 16, -2.0), (32, 0, 1.0), (-16, -8, 3.0)):
        assert_identical(*kernel(x, stop, rows, fill), T(pad(x[:, :stop], (0, 0, 0, rows), value=fill)))


def test_an_amax_starts_anew_on_each_call_and_keeps_a_nan(device):
    x = torch.randn(70, 90, dtype=torch.bfloat16, device=device)
    kernel = tt.schedule(define(lambda x: [P(x), amax(x)], x), [x])
    for data in (x * 100, x, x * 0):
        assert_identical(kernel(data)[1], data.abs().max())
    x[69, 89] = torch.nan
    assert kernel(x)[1].isnan()


def test_an_amax_leaves_out_the_zeros_that_tma_loads_beyond_the_edge(device):
    x = torch.randn(72, 88, device=device) - 100
    fd = define(lambda x: [P(x), amax(ops.add(x, 100.0))], x)
    kernel = tt.schedule(fd, [x], tt.TransposeParams(use_tma_load=True))
    assert_identical(kernel(x)[1], (x + 100).abs().max())


NO_AMAX = {
    "signed": lambda x: ops.max(x, [0, 1]),
    "negated": lambda x: ops.max(ops.neg(ops.abs(x)), [0, 1]),
    "least": lambda x: ops.min(ops.abs(x), [0, 1]),
    "sum": lambda x: ops.sum(ops.abs(x), [0, 1]),
    "of each row": lambda x: ops.max(ops.abs(x), [1]),
    "of doubles": lambda x: amax(ops.cast(x, nv.DataType.Double)),
    "of integers, whose abs may be negative": lambda x: ops.max(
        ops.cast(ops.abs(ops.cast(x, nv.DataType.Int32)), FLOAT), [0, 1]
    ),
    "rounded on the way": lambda x: ops.cast(ops.cast(amax(x), HALF), FLOAT),
    "used further": lambda x: ops.reciprocal(amax(x)),
    "expanded": lambda x: ops.expand(amax(x, keepdim=True), [64, 64]),
}


@pytest.mark.parametrize("name", NO_AMAX)
def test_other_reductions_are_left_to_stock_nvfuser(name):
    x = meta(64, 64)
    assert "it has a reduction" in tt.explain(define(lambda x: [P(x), NO_AMAX[name](x)], x), [x]).reason


def test_a_squeeze_of_an_expanded_axis_is_no_mismatch():
    x = meta(1, 64, 64)
    fd = define(lambda x: P(ops.squeeze(ops.expand(x, [8, 64, 64]), [0], squeeze_expanded=True)), x)
    assert tt.explain(fd, [x]).reason == "it squeezes or reduces an expanded axis"


def test_sizes_that_do_not_fit_are_named():
    x, y = meta(64, 64), meta(64, 48)
    with pytest.raises(InputMismatch, match=r"`cat` gets shapes that do not match: \(64, 64\), \(64, 48\)"):
        tt.explain(define(lambda x, y: P(ops.cat([x, y], 0)), x, y), [x, y])
    with pytest.raises(InputMismatch, match="a slice reaches outside"):
        tt.explain(define(lambda x: P(ops.slice(x, [8, 0], [80, 64], manual_normalization=True)), x), [x])


def test_a_shift_in_place_reads_before_it_writes(device, launches):
    x = torch.randn(200, 200, device=device)
    expected = T(pad(x, (8, -8)))
    tt.schedule(define(lambda x: (swapped(ops.pad(x, [8, -8])), x), x), [x])(x)
    assert_identical(x, expected)
    assert len(launches) == 1


def random_step(generator, value, tensor):
    """The same move on nvFuser's value and on eager's tensor."""
    rank, shape, axis = tensor.dim(), list(tensor.shape), generator.randrange(tensor.dim())
    kind = generator.choice(["slice", "pad", "cat", "permute", "reshape", "segment_set"])
    if kind == "slice":
        starts = [generator.randint(0, size // 3) for size in shape]
        stops = [generator.randint(size - size // 3, size + 2) for size in shape]
        return ops.slice(value, starts, stops), tensor[tuple(map(slice, starts, stops))]
    if kind == "pad":
        widths = [generator.randint(-(size // 3), 5) for size in shape[axis:][::-1] for _ in range(2)]
        return ops.pad(value, widths, 7.0), pad(tensor, widths, value=7.0)
    if kind == "cat":
        return ops.cat([value, ops.mul(value, 2.0)], axis), torch.cat([tensor, tensor * 2], axis)
    if kind == "permute":
        dims = generator.sample(range(rank), rank)
        return ops.permute(value, dims), tensor.permute(dims)
    if kind == "reshape":
        return ops.reshape(value, shape[::-1]), tensor.reshape(shape[::-1])
    return ops.segment_set(value), tensor


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_moves(seed, device):
    generator, taken = random.Random(seed), 0
    for _ in range(8):
        x = torch.randn([generator.randint(6, 30) for _ in range(generator.randint(2, 3))], device=device)
        with nv.FusionDefinition() as fd:
            value, expected = fd.define_tensor(generator.choice([x.shape, [-1] * x.dim()]), True, FLOAT), x
            for _ in range(generator.randint(1, 4)):
                value, expected = random_step(generator, value, expected)
            fd.add_output(P(ops.neg(value)))
        if "not a transpose" in str(tt.explain(fd, [x]).reason):
            continue
        assert_identical(*tt.schedule(fd, [x])(x), T(-expected))
        taken += 1
    assert taken >= 4


@pytest.mark.parametrize(
    ("fusion", "eager", "plans"),
    [
        (lambda x: ops.segment_set(rectified(swapped(x))), lambda x: T(x.relu()), 1),
        (lambda x: P(ops.mul(x, x.size(0))), lambda x: T(x * len(x)), 1),
        (lambda x: P(ops.slice(x, [8, 0], [x.size(0), 96], manual_normalization=True)), lambda x: T(x[8:]), 3),
    ],
)
def test_new_lengths_share_a_plan_unless_nvfuser_needs_the_sizes(fusion, eager, plans, device, flag, launches):
    inputs = [torch.randn(length, 96, device=device) for length in (168, 200, 232)]
    fd = define(fusion, inputs[0])
    for x in inputs:
        assert_identical(*flag(fd, x), eager(x))
    assert len(launches) == 3 and len(set(map(id, launches))) == plans


@pytest.mark.parametrize(
    ("width", "number", "expected"),
    [
        (lambda size, k: ops.mul(size, ops.cast(k, FLOAT)), 0.5, 25),
        (lambda size, k: ops.mul(ops.div(size, 4.0), k), 3.0, 37),
        (lambda size, k: ops.div(size, k), 4, 12),
        (lambda size, k: ops.cast(k, nv.DataType.Bool), 5, 1),
    ],
)
def test_a_size_may_pass_through_a_float_or_a_bool(width, number, expected, device, flag, launches):
    x = torch.randn(40, 50, device=device)
    fd = define(lambda x, k: P(ops.pad(x, [0, ops.cast(width(x.size(1), k), nv.DataType.Int)])), x, number)
    assert_identical(*flag(fd, x, number), T(pad(x, (0, expected))))
    assert len(launches) == 1


def test_one_amax_may_be_two_outputs(device, flag, launches):
    x = torch.randn(80, 96, device=device)
    _, wide, narrow = flag(define(lambda x: [P(x), amax(x), ops.cast(amax(x), HALF)], x), x)
    assert (wide, narrow) == (x.abs().max(), x.abs().max().half()) and len(launches) == 1


def test_many_small_padded_matrices_share_blocks():
    x = meta(8000, 16, 16)
    plan = tt.explain(define(lambda x: P(ops.pad(x, [1, 1, 1, 1])), x), [x]).plan
    assert plan.params.method == "runs" and prod(plan.grid) < len(x)


def test_a_stack_along_the_innermost_axis_is_a_transpose(device, flag, launches):
    x, y = torch.randn(2, 72, 40, device=device)
    fd = define(lambda x, y: dense(ops.cat([ops.broadcast(part, [False, False, True]) for part in (x, y)], 2)), x, y)
    assert_identical(*flag(fd, x, y), torch.stack([x, y], 2))
    assert len(launches) == 1
