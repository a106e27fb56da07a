"""The lengths of an axis that keeps changing share a few kernels."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from emulator import Unlaunched
from functions import random_function
from support import FIRST_SEED, FP8, Guarded, T, assert_identical, forget_changing_sizes, meta, plan_of, random_bits
from torch.nn.functional import pad

import tma_transpose as tt
from tma_transpose.heuristics import changing
from tma_transpose.perf.drawn_jobs import draw_job, job_of
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import H100
from tma_transpose.runtime import launch
from tma_transpose.targets import analyze_target


def rows(length, *others):
    return torch.empty(length, *others, dtype=torch.bfloat16)


@pytest.fixture
def kernels(emulated, monkeypatch):
    """Those that calls have launched, in order."""
    launched = []

    class Noting(Unlaunched):
        def __init__(self, plan, *rest):
            super().__init__(plan, *rest)
            self.kernel = plan.kernel

        def launch(self, *_):
            launched.append(self.kernel)

    monkeypatch.setattr(launch, "Launcher", Noting)
    return launched


@pytest.mark.long
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("name", ["transpose", "head split", "cast_transpose", "quantize", "fuse"])
def test_every_length_up_to_four_thousand_takes_at_most_eight(name, seed, kernels):
    call = {
        "transpose": tt.transpose,
        "head split": lambda x: tt.transpose(x.view(1, len(x), 32, 128), 1, 2),
        "cast_transpose": lambda x: tt.cast_transpose(x, FP8, 2.0),
        "quantize": lambda x: tt.quantize(x, (1, 128)),
        "fuse": tt.fuse(lambda x: T(x.relu()), strict=True),
    }[name]
    lengths, whole = list(range(1, 4001)), rows(4000, 4096)
    for length in lengths if seed is None else random.Random(seed).sample(lengths, len(lengths)):
        call(whole[:length])
    assert len(kernels) == len(lengths) and len(set(kernels)) <= 8


@pytest.mark.long
@pytest.mark.parametrize(
    "function",
    [lambda x: T(torch.cat([x[:77] * 2, x])), lambda x: T(pad(x, (0, 0, 1, 1)))],
    ids=["join", "pad"],
)
def test_a_joined_or_padded_axis_takes_at_most_five(function, kernels):
    fused, whole = tt.fuse(function, strict=True), rows(4000, 4096)
    for length in random.Random(0).sample(range(78, 4001), 200):
        fused(whole[:length])
    assert len(kernels) == 200 and len(set(kernels)) <= 5


@pytest.mark.long
@pytest.mark.parametrize(
    "first", [(), (3459, 1578, 3105), (4000, 3001), (3916, 3536, 3883), (3250, 2351), (676, 1713)], ids=str
)
def test_a_join_along_the_inner_axis_takes_at_most_four(first, kernels):
    """The second length's own kernel serves later ones, and no tile grows to take a short axis whole."""
    fused, lengths = tt.fuse(lambda a, x: T(torch.cat([a, x], 1)), strict=True), (1, 2, 3, 4, 19, 77, 436, 2000, 4000)
    for length in (*first, *lengths):
        fused(rows(4096, 77), rows(4096, length))
    assert len(kernels) == len(first) + len(lengths) and len(set(kernels)) <= 4


@pytest.mark.parametrize("lengths", [(21, 22, 6), (5, 6, 22, 7, 40)], ids=str)
def test_rows_may_shrink_below_a_vector_and_grow_again(lengths, device, launches):
    for length in lengths:
        x = random_bits((24, 50, 50, length), torch.uint8, device)[..., :-1]
        assert_identical(tt.permute(x, (0, 3, 1, 2)), T(x, (0, 3, 1, 2)))
    assert len(launches) == len(lengths)


def test_params_suit_a_shape_whatever_lengths_came_before(kernels):
    def cropped(x):
        return T(x[..., :-1], (0, 3, 1, 2))

    params = plan_of(cropped, [meta(64, 50, 50, 4, dtype=torch.uint8)], method="runs").params
    fused = tt.fuse(cropped, params, strict=True)
    for length in (4, 5, 7, 9, 12, 4):
        fused(torch.empty(64, 50, 50, length, dtype=torch.uint8))
    assert len(kernels) == 6 and all(kernel.fill for kernel in kernels)


def test_params_that_take_a_short_axis_whole_suit_its_later_lengths(kernels):
    fused = tt.fuse(T, plan_of(T, [meta(40001, 41, dtype=torch.bfloat16)]).params, strict=True)
    for length in (41, 39, 37):
        fused(rows(40001, length))
    assert [kernel.tile[0] for kernel in kernels] == [41, 39, 37]


def test_a_short_length_takes_the_kernel_of_long_ones_with_the_right_values(device, launches, monkeypatch):
    monkeypatch.setattr(changing, "REUSE_SECONDS", 1)  # whatever the card's rates
    fused = tt.fuse(lambda a, x: T(torch.cat([a, x], 1)), strict=True)
    for length in (916, 2532, 882, 10, 14):  # on every card, the first two use up OWN_KERNELS
        a, x = (random_bits((4096, columns), torch.bfloat16, device) for columns in (13, length))
        assert_identical(fused(a, x), T(torch.cat([a, x], 1)))
    assert len(launches) == 5 and launches[-1].kernel.tile[0] > 13 + 14
    assert launches[-1].params.method == "runs" and launches[-1].kernel in [plan.kernel for plan in launches[:3]]


def test_a_second_length_keeps_its_own_kernel_where_a_wider_one_would_spill():
    first = plan_of(T, [meta(64, 64)])
    own = plan_of(lambda a, x: T(torch.cat([a, x], 1)), [meta(4096, 77), meta(4096, 2332)])
    problem = replace(own.problem, changing_axis=0)
    wider = make_plan(problem, H100, compiled=[first])
    assert wider.kernel != own.kernel
    assert make_plan(problem, H100, None, lambda plan: plan.kernel == wider.kernel, [first]) == own


def test_shapes_that_differ_in_several_axes_keep_their_own(kernels):
    shapes = [(9, 4096), (101, 2048), (70, 8192), (2050, 1024), (20, 512)]
    for shape in shapes:
        tt.transpose(rows(*shape))
    assert kernels == [plan_of(T, [meta(*shape, dtype=torch.bfloat16)]).kernel for shape in shapes]


def test_where_a_shared_kernel_would_be_slow_short_lengths_still_take_few(kernels):
    whole = rows(256, 2**20)
    for length in range(256, 1, -1):
        tt.transpose(whole[:length])
    assert kernels[-1].tile[-1] <= 8 and len(set(kernels)) < 25


@pytest.mark.parametrize("reuses", [False, True])
def test_a_shared_kernel_gives_the_right_values_for_every_alignment(reuses, device, launches, monkeypatch):
    """The first two have their own."""
    if not reuses:
        monkeypatch.setattr(changing, "REUSE_SECONDS", -1)
    for length in (2, 9, 3, 12, 24, 261, 262, 268, 264):
        x, guarded = (
            random_bits((length, 2048), torch.bfloat16, device),
            Guarded((2048, length), torch.bfloat16, device),
        )
        assert_identical(tt.transpose(x, out=guarded.tensor), T(x))
        guarded.assert_surroundings_untouched()
    own, small, large = ({plan.kernel for plan in part} for part in (launches[:2], launches[2:5], launches[5:]))
    if reuses:  # which of the earlier kernels a length takes depends on the card's rates
        assert len((small | large) - own) <= 1
    else:
        assert len(small) == len(large) == 1 and launches[-1].params.method == "runs"


def test_a_length_of_under_two_tiles_shares_the_run_kernel_of_longer_ones(emulated, launches, monkeypatch):
    monkeypatch.setattr(changing, "REUSE_SECONDS", -1)
    for length in (2, 9, 40, 262):
        x, guarded = random_bits((length, 2048), torch.bfloat16, "cpu"), Guarded((2048, length), torch.bfloat16, "cpu")
        assert_identical(tt.transpose(x, out=guarded.tensor), T(x))
        guarded.assert_surroundings_untouched()
    *_, short, longer = launches
    assert short.params.method == "runs" and short.kernel == longer.kernel


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("function", [T, lambda x: T(x.flip(0, 1)), lambda x: T(x.roll((5, 3), (0, 1)))])
def test_a_tile_may_be_longer_than_a_changing_axis(function, axis, device):
    params = tt.TransposeParams(method="runs", tile_size1=128, tile_size2=128, chunks_per_thread=8)
    for length in (301, 128, 127, 33, 7, 6):
        x = random_bits((259, length) if axis == 0 else (length, 259), torch.bfloat16, device)
        analysis, arguments = analyze_target(function, [x])
        problem = replace(analysis.problem, changing_axis=axis, is_always_cut=True)
        plan = make_plan(problem, launch.gpu_of(x.device), params)
        assert problem.sizes[axis] == length and plan.kernel.tile[axis] == 128
        guarded = Guarded(x.T.shape, x.dtype, device)
        launch.launcher_of(plan, x.device)(
            [*(x.data_ptr() for _ in problem.inputs), guarded.tensor.data_ptr()], arguments
        )
        assert_identical(guarded.tensor, function(x))
        guarded.assert_surroundings_untouched()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Casting complex values", "ignore:ComplexHalf", "ignore:.*deprecated")
def test_any_axis_of_a_random_functions_kernel_may_change():
    shared = Counter()
    for seed in range(FIRST_SEED, FIRST_SEED + 150):
        function = random_function(seed)
        forget_changing_sizes()
        try:
            problem = analyze_target(function.compiled(), function.inputs("cpu"))[0].problem
            own = make_plan(problem, H100).kernel
        except tt.Unsupported:  # it needs no kernel, or reads nothing
            continue
        for axis in range(len(problem.sizes)):
            is_own = make_plan(replace(problem, changing_axis=axis), H100).kernel == own
            shared[any(operand.window for operand in problem.operands)] += not is_own
    assert shared[False] > 20 and shared[True] > 5, shared


@pytest.mark.long
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 4))
def test_a_drawn_job_takes_any_run_of_short_lengths(seed, kernels):
    """Tensors of megabytes, which the random functions never have, and whose rows have gaps."""
    generator = random.Random(seed)
    for _ in range(12):
        shape = [64, 50, generator.choice([24, 50]), generator.choice([4, 6, 20])]
        _, dims, dtype, op = draw_job(generator, shape)
        job, shapes_of = job_of(op)
        axis, is_plain = generator.choice([1, 2, 3, 3]), generator.random() < 0.5
        fused = tt.fuse(lambda *inputs, job=job, dims=dims: job(lambda y: T(y, dims), *inputs), strict=True)
        forget_changing_sizes()
        for _ in range(8):
            shape[axis] = generator.randint(4, generator.choice([9, 40]))
            x = torch.empty(*shape[:-1], shape[-1] + 1, dtype=getattr(torch, dtype))[..., :-1]
            kernels.clear()
            if is_plain:
                tt.permute(x, (0, 3, 1, 2))
            else:
                fused(x, *(x.new_empty(sizes) for sizes in shapes_of(x)))
            assert kernels, (op, dims, shape)
