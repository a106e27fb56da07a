"""A shape that joins a class gets what planning it alone would give, and is not planned."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from quantizing import assert_same, reference
from support import FP8, Guarded, T, assert_identical, random_bits

import tma_transpose as tt
from tma_transpose.ir.problem import dense_strides
from tma_transpose.ir.recipes import BLOCKS, LAYOUTS, Recipe
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.planner import make_plan
from tma_transpose.planning.gpu import KNOWN_GPUS
from tma_transpose.planning.params import TransposeParams
from tma_transpose.pytorch import cast, permute, quantize
from tma_transpose.runtime import call, launch, shape_classes
from tma_transpose.runtime.arguments import Arguments

CPU = torch.device("cpu")


class Unlaunched:
    """A launcher's arguments, with no kernel behind them."""

    def __init__(self, plan, device, renderer=OWN_RENDERER):
        self.arguments = Arguments(plan, renderer.render(plan.kernel, plan.gpu).parameters)


@pytest.fixture
def planning_only(emulated, monkeypatch):
    monkeypatch.setattr(launch, "Launcher", Unlaunched)


@pytest.fixture
def planned(monkeypatch):
    """The problems that were planned in full."""
    problems = []
    monkeypatch.setattr(call, "make_plan", lambda problem, *rest: problems.append(problem) or make_plan(problem, *rest))
    return problems


def random_family(generator):
    """Gives a function from sizes to the arguments of `call_for`, and sizes to start from."""
    rank, kind = generator.choice([2, 2, 3, 4]), generator.choice(["permute", "permute", "cast", "quantize"])
    dtype = generator.choice([torch.bfloat16, torch.float32, *[torch.uint8, torch.float64] * (kind == "permute")])
    dims, has_target = tuple(generator.sample(range(rank), rank)), generator.random() < 0.3
    order = generator.choice([None, None, generator.sample(range(rank), rank)])
    gap, address = generator.choice([0, 0, 0, 1, 8]), generator.choice([0, 0, 0, dtype.itemsize])
    flag, has_scales = generator.random() < 0.3, generator.random() < 0.3
    recipe = Recipe(
        generator.choice(list(BLOCKS)), "float8_e4m3fn", generator.choice(list(LAYOUTS)), True, 1 + 15 * flag
    )

    def tensor(sizes, dtype, order=None, gap=0, address=0):
        return tuple(sizes), dense_strides([size + gap for size in sizes], order), dtype, CPU, address

    def arguments(sizes):
        x = tensor(sizes, dtype, order, gap, address)
        if kind == "permute":
            target = tensor([sizes[dim] for dim in dims], dtype, gap=gap) if has_target else None
            return permute._analyze, (x, target), dims, flag and not has_target
        if kind == "quantize":
            has_groups = has_target and rank == 2 and recipe.measures_first
            return quantize._analyze, (x, tensor([5], torch.int32) if has_groups else None), recipe
        pair = tensor(sizes, FP8), tensor([*sizes[:-2], *sizes[:-3:-1]], FP8)
        scale = tensor([sizes[-2], 1], torch.float32) if has_scales else None
        return cast._analyze, (x, scale, *(pair if has_target else (None, None))), FP8, flag and has_target

    longest = generator.choice([10, 14, 18, 22, 26, 32]) / rank
    return arguments, [generator.choice([1, 8, 32]) * round(2 ** generator.uniform(0, longest)) for _ in range(rank)]


@pytest.mark.parametrize("gpu", ["h100", "gb200"])
@pytest.mark.parametrize("seed", range(3))
def test_every_shape_that_a_class_admits_has_its_kernels_and_passes_the_validators(
    seed, gpu, planning_only, monkeypatch
):
    monkeypatch.setattr(launch, "gpu_of", lambda device: KNOWN_GPUS[gpu])
    generator, admitted, methods = random.Random(f"{seed} {gpu}"), 0, set()
    for _ in range(60):
        arguments, sizes = random_family(generator)
        analyze, tensors, *settings = arguments(sizes)
        numbers = [number for key in tensors if key for number in (*key[0], *key[1])]
        try:
            known = shape_classes.ShapeClass(analyze, tensors, settings, numbers)
        except tt.Unsupported:
            continue
        model = known.first.plan
        tile = TransposeParams(tile_size1=model.params.tile_size1, tile_size2=model.params.tile_size2)
        assert known.measures_of(*numbers) == known.first.measures_for(analyze(*tensors, *settings), model)
        for _ in range(40):  # near and far, and not only those that would be filed with it
            steps = [generator.choice([0, 0, 1, 8, 32, size]) * generator.randint(-3, 3) for size in sizes]
            _, others, *_ = arguments([max(size + step, 1) for size, step in zip(sizes, steps, strict=True)])
            measures = known.measures_of(*(number for key in others if key for number in (*key[0], *key[1])))
            if measures is None or others == tensors:
                continue
            analysis = analyze(*others, *settings)
            alone = make_plan(analysis.problem, model.gpu, tile if model.params.method == "runs" else None)
            assert [(p.kernel, p.shared_bytes) for p in alone.passes] == [
                (p.kernel, p.shared_bytes) for p in model.passes
            ]
            for own, first in zip(alone.tensor_maps, model.tensor_maps, strict=True):
                assert own is first or replace(own, sizes=first.sizes, strides=first.strides) == first
            assert measures == known.first.measures_for(analysis, alone)
            admitted += 1
            methods.add(model.params.method)
    assert admitted > 200 and methods == {"tma", "registers", "runs", "blocks"}


def test_a_class_ends_where_a_limit_does(planning_only):
    def kernel(rows):
        x = (rows, 8, 32), (256, 32, 1), torch.float32, CPU, 0
        return shape_classes.call_for(permute._analyze, (x, None), (0, 2, 1), False).plan.kernel

    assert kernel(2**22 - 64) == kernel(2**22 - 32) and not kernel(2**22 - 32).wide_indices
    assert kernel(2**22).wide_indices


def check_transpose(x):
    assert_identical(tt.transpose(x), T(x))


def check_out(x):
    guarded = Guarded(x.mT.shape, x.dtype, x.device, (x.shape[0] + 8, 1))
    assert_identical(tt.transpose(x, out=guarded.tensor).contiguous(), T(x))
    guarded.assert_surroundings_untouched()


def check_head_split(x):
    heads = x.view(1, len(x), 4, -1)
    assert_identical(tt.permute(heads, (0, 2, 1, 3)), T(heads, (0, 2, 1, 3)))


def check_cast(x):
    cast, transposed = tt.cast_transpose(x, FP8, 2.0, amax=(amax := torch.zeros((), device=x.device)))
    assert_identical(cast, (x.float() * 2).to(FP8))
    assert_identical(transposed, T(cast))
    assert amax == x.abs().max()


def check_quantize(x):
    assert_same(tt.quantize(x, "row"), reference(x, "row"))


@pytest.mark.parametrize("first", [136, 137])
@pytest.mark.parametrize("check", [check_transpose, check_out, check_head_split, check_cast, check_quantize])
def test_new_lengths_give_the_right_values_and_are_not_planned(check, first, device, planned, launches):
    lengths = first, first + 32, first + 96, first + 32, first
    for length in lengths:
        check(torch.randn(length, 320, device=device, dtype=torch.bfloat16))
    assert len(planned) == 1 and len(launches) == len(lengths) * len(launches[-1].passes)


def test_an_overlap_that_only_the_longer_shape_has_is_seen(device, planned, launches):
    memory = random_bits([2 * 232 * 320], torch.float32, device)
    for rows in (136, 232):
        x, out = memory[: rows * 320].view(rows, 320), memory[136 * 320 :][: rows * 320].view(320, rows)
        expected = T(x)
        assert_identical(tt.transpose(x, out=out), expected)
    assert len(planned) == 1 and len(launches) == 2


def test_host_memory_is_flat_from_two_thousand_shapes_to_twenty_thousand(planning_only, planned):
    shapes = [(rows, columns) for rows in range(2112, 4096, 8) for columns in range(1056, 2048, 8)]
    random.Random(0).shuffle(shapes)

    def objects_after(some):
        for rows, columns in some:
            assert permute._planned(((rows, columns), (columns, 1), torch.float32, CPU, 0), (1, 0), False, None)
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(shapes[:2000])
    assert objects_after(shapes[2000:20_000]) - early < 5000 and len(planned) < 100


@pytest.mark.gpu
def test_threads_with_different_shapes_share_a_class(launches):
    def work(rows):
        x = torch.randn(rows, 320, device="cuda")
        return all(torch.equal(tt.transpose(x), x.T) for _ in range(200))

    assert work(136)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, (168, 200, 232)))
    assert len(set(map(id, launches))) == 1
