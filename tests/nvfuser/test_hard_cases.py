"""Small inputs modelled on public bug reports. Each stands for a kind of fault."""

import random

import pytest
import torch
from definitions import P, define, dense, nv_dtype, ops, summed
from support import FP8, SETTINGS, assert_identical, meta, plan_of, random_bits

import tma_transpose as tt
from tma_transpose.nvfuser.native import nv
from tma_transpose.planning.gpu import KNOWN_GPUS
from tma_transpose.runtime import nvrtc


def full(device, size):
    """The emulator takes the same case at a smaller size."""
    return size if device == "cuda" else min(size, size % 64 + 64)


def uses_tma(plan):
    return [tensor_map is not None for tensor_map in plan.tensor_maps]


@pytest.mark.parametrize("kind", ["row", "column", "0-d", "expanded"])
def test_a_broadcast_operand_stays_out_of_the_tma_box(kind, device, flag, launches):
    m, n = full(device, 1024), full(device, 2048)
    x = torch.randn(m, n, device=device)
    bias = torch.rand({"row": (m,), "column": (n, 1), "0-d": (), "expanded": (1, m)}[kind], device=device) + 1
    bias = bias.expand(n, m) if kind == "expanded" else bias
    fd = define(lambda x, b: dense(ops.add(P(x), ops.broadcast(b, [True, False]) if kind == "row" else b)), x, bias)
    assert_identical(*flag(fd, x, bias), (x.T + bias).contiguous())
    assert uses_tma(*launches)[:2] == [True, False]


def row_scaling(device):
    x, scale = (torch.randn(8192, n, dtype=torch.bfloat16, device=device) for n in (5120, 1))
    return lambda x, s: ops.cast(ops.mul(x, s), nv_dtype(torch.bfloat16)), [x, scale], x * scale


def free_view(device):
    x = torch.randn(5120, 13824, dtype=torch.bfloat16, device=device)
    return lambda x: ops.permute(x, [1, 0]), [x], x.T


def inferred_layout(device):
    x = torch.randn(1024, 2048, device=device)
    return lambda x: ops.neg(ops.permute(x, [1, 0])), [x], -x.T


def upstream_reduction(device):
    x, y = torch.randint(9, (1024, 1, 512, 1), device=device).float(), torch.randn(1024, 128, 1, 4, device=device)
    return lambda x, y: ops.add(ops.sum(x, [2]), ops.squeeze(y, [2])), [x, y], x.sum(2) + y.squeeze(2)


DECLINED = {
    row_scaling: "not a transpose",
    free_view: "is a view",
    inferred_layout: "not a transpose",
    upstream_reduction: "reduction",
}


@pytest.mark.parametrize("case", DECLINED, ids=lambda case: case.__name__)
def test_what_is_not_ours_is_declined_with_its_reason(case):
    body, inputs, _ = case("meta")
    assert DECLINED[case] in tt.explain(define(body, *inputs), inputs).reason


@pytest.mark.gpu
@pytest.mark.parametrize("case", DECLINED, ids=lambda case: case.__name__)
def test_what_is_declined_comes_out_right(case, flag, launches):
    body, inputs, expected = case("cuda")
    (found,) = flag(define(body, *inputs), *inputs)
    assert_identical(found, expected)
    assert not launches and (found.data_ptr() == inputs[0].data_ptr()) == (case is free_view)


def test_a_reshape_across_an_expanded_axis(device, flag, launches):
    def body(x):
        wide = ops.reshape(ops.broadcast_in_dim(x, [10240, 3, 2], [0, 2]), [10240, 2, 3])
        return ops.reshape(ops.permute(wide, [1, 0, 2]), [20480, 3])

    x = torch.randn(10240, 2, device=device)
    expected = x[:, None].expand(10240, 3, 2).reshape(10240, 2, 3).permute(1, 0, 2).reshape(20480, 3)
    assert_identical(*flag(define(body, x), x), expected)
    assert len(launches) == 1


def test_one_definition_with_changing_shapes(device, flag, launches, monkeypatch):
    n = full(device, 1024)
    fd = define(P, meta(n, n, dtype=torch.float16))
    for place, shape in enumerate([(n, n), (n, n + 4), (n + 4, n), (n, n)]):
        if place == 3:
            monkeypatch.delattr(nvrtc, "compile_source")
        x = random_bits(shape, torch.float16, device)
        assert_identical(*flag(fd, x), x.T.contiguous())
    assert len(launches) == 4 and launches[3] is launches[0] and any(uses_tma(launches[3]))


@pytest.mark.parametrize("body", [P, lambda x: P(ops.neg(x))], ids=["copy", "fused"])
def test_an_offset_pointer_after_an_aligned_one(body, device, flag, launches):
    n = full(device, 1024)
    memory = torch.randn(n * n + 1, device=device)
    fd = define(body, memory[1:].view(n, n))
    for x in (memory[:-1].view(n, n), memory[1:].view(n, n)):
        assert_identical(*flag(fd, x), (x if body is P else -x).T.contiguous())
    assert [uses_tma(plan)[0] for plan in launches] == [True, False]


def test_a_store_spills_onto_no_neighbour(device, launches):
    x = random_bits((466, 32), torch.int32, device)
    buffer = torch.full((32, 512), 7, dtype=torch.int32, device=device)
    tt.permute(x, (1, 0), out=buffer[:, :466])
    assert torch.equal(buffer[:, :466], x.T) and bool((buffer[:, 466:] == 7).all())
    assert not uses_tma(*launches)[1]


@pytest.mark.parametrize("shape", [(128, 0), (0, 128)])
def test_an_empty_tensor_launches_nothing(shape, device, flag, launches):
    x = torch.empty(shape, dtype=torch.float16, device=device)
    assert tt.permute(x, (1, 0)).shape == shape[::-1]
    if device == "cuda":
        assert_identical(*flag(define(P, x), x), x.T)
    assert not launches


def test_the_stride_of_a_size_1_axis_is_ignored(device, flag, launches):
    x = random_bits((32, 128), torch.bfloat16, device).as_strided((1, 32, 128), (3, 128, 1))
    assert_identical(*flag(define(P, x), x), x.mT.contiguous())
    assert len(launches) == 1 and not launches[0].notes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dtype"), [((70000, 32, 32), torch.float32), ((50000, 50000), torch.bfloat16)], ids=["grid", "64-bit"]
)
@pytest.mark.parametrize("params", [None, tt.TransposeParams(method="runs")], ids=["default", "runs"])
def test_past_the_grids_limit_and_past_32_bits(shape, dtype, params, launches):
    x = torch.randn(shape, dtype=dtype, device="cuda")
    (found,) = tt.schedule(define(P, x), [x], params)(x)
    assert len(launches) == 1 and found.is_contiguous()
    assert all(map(torch.equal, found.chunk(16), x.mT.chunk(16)))


@pytest.mark.parametrize("dims", [(0, 2, 1), (1, 0, 2)])
def test_a_permutation_written_into_its_own_input(dims, device, flag, launches):
    n = full(device, 256)
    x = torch.randn((64 if device == "cuda" else 2, n, n) if dims[0] == 0 else (n, n, 8), device=device)
    fd = define(lambda x: (ops.permute(x, list(dims)), x), x)
    for _ in range(3):
        expected = x.permute(dims).contiguous()
        flag(fd, x)
        assert_identical(x, expected)
    assert len(launches) == 3


@pytest.mark.gpu
def test_a_declined_fusion_does_not_race_in_place_either(flag, launches):
    x = torch.randint(9, (64, 256, 256), device="cuda").float()
    fd = define(lambda x: [(ops.permute(x, [0, 2, 1]), x), ops.sum(x, [0])], x)
    transposed, total = x.mT.contiguous(), x.sum(0)
    assert_identical(*flag(fd, x), total)
    assert_identical(x, transposed)
    assert not launches


def test_one_input_in_both_orders(device, flag, launches):
    x = torch.randn(full(device, 2048), full(device, 2048), device=device)
    assert_identical(*flag(define(lambda x: ops.add(x, ops.permute(x, [1, 0])), x), x), x + x.T)
    assert len(launches) == 1


def test_two_layouts_from_one_read_with_one_odd_pitch(device, flag, launches):
    def body(x, scale):
        return [q := ops.cast(ops.mul(x, scale), nv_dtype(FP8)), P(q)]

    x = torch.randn(full(device, 896), full(device, 712), dtype=torch.bfloat16, device=device)
    scale = torch.tensor(200.0, device=device)
    expected = (x.float() * scale).clamp(-448, 448).to(FP8)
    for straight, crossed in (flag(define(body, x, scale), x, scale), tt.cast_transpose(x, FP8, scale)):
        assert_identical(straight, expected)
        assert_identical(crossed, expected.T.contiguous())
    assert len(launches) == 2


def test_a_padded_output(device, launches):
    x = torch.randn(4, 4097, 57, device=device)
    found = tt.permute(x, (0, 2, 1), pad=True)
    assert found.stride() == (233700, 4100, 1) and torch.equal(found, x.mT) and len(launches) == 1


def test_a_slice_as_input(device, flag, launches):
    x = random_bits((8, full(device, 2048), 192), torch.bfloat16, device)[:, :, 160:176]
    assert_identical(*flag(define(P, x), x), x.mT.contiguous())
    assert len(launches) == 1


@pytest.mark.parametrize("count", [65, 100])
def test_many_operands(count, device, flag, launches):
    inputs = list(torch.randint(-9, 9, (count, full(device, 512), full(device, 512)), device=device).float())
    assert_identical(*flag(summed(count, 1)[0], *inputs), sum(inputs).T.contiguous())
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"is_output_smem_transpose": True, "use_tma_store": False}, "Set use_tma_store=True, or is_output_smem"),
        ({"is_output_smem_transpose": False, "use_tma_load": False}, "Set use_tma_load=True, or is_output_smem"),
        ({"tile_size1": 0}, "tile_size1=0: give an integer of at least 1"),
    ],
)
def test_contradictory_parameters(params, message):
    with pytest.raises(tt.InvalidParams, match=message):
        tt.TransposeParams(**params)


def test_no_tensor_map_for_a_small_strided_tensor_on_blackwell():
    x = meta(64, 128)[:, :64]
    assert uses_tma(plan_of(define(P, x), [x], method="tma"))[0]
    plan = plan_of(define(P, x), [x], KNOWN_GPUS["gb200"], method="tma")
    assert not uses_tma(plan)[0] and "compute capability 10" in plan.notes[0]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("independent", [False, True])
def test_no_tile_is_read_before_its_wait(independent, setting, device, launches):
    x, y = torch.randn(2, 5, full(device, 1000), full(device, 2072), device=device)
    fd = define(lambda x, y: [P(y if independent else ops.add(x, y)), P(x)], x, y)
    first, second = tt.schedule(fd, [x, y], tt.TransposeParams(**SETTINGS[setting]))(x, y)
    assert_identical(first, (y if independent else x + y).mT.contiguous())
    assert_identical(second, x.mT.contiguous())
    assert len(launches) == 1


def test_reshapes_around_the_permute(device, flag, launches):
    batch, length = (8, 1024) if device == "cuda" else (2, 64)
    x = random_bits((batch, length, 1024), torch.bfloat16, device)
    with nv.FusionDefinition() as fd:
        heads = ops.reshape(fd.define_tensor([-1] * 3, True, nv_dtype(x.dtype)), [batch, length, 16, 64])
        fd.add_output(dense(ops.reshape(ops.permute(heads, [0, 2, 3, 1]), [batch * 16, 64, length])))
    assert_identical(*flag(fd, x), x.view(batch, length, 16, 64).permute(0, 2, 3, 1).reshape(-1, 64, length))
    assert len(launches) == 1


@pytest.mark.parametrize("seed", range(8))
def test_the_run_kernel_adds_in_place_with_no_scratch(seed, device, launches, monkeypatch):
    """Each element has to be stored once, by a block that has loaded it, whatever the shifts and the halo."""
    generator = random.Random(seed)
    shape = [generator.choice([67, 130, 201]) * (9 if device == "cuda" else 1) for _ in range(2)]
    dtype, offset = generator.choice([torch.bfloat16, torch.float32, torch.float64]), generator.randrange(8)
    x = torch.randint(1, 9, shape, device=device).to(dtype)
    y = torch.randint(1, 9, [offset + x.numel()], device=device).to(dtype)[offset:].view(x.T.shape)
    expected = y + x.T
    fd = define(lambda x, y: (ops.cast(ops.add(y, ops.permute(x, [1, 0])), nv_dtype(dtype)), y), x, y)
    kernel = tt.schedule(fd, [x, y], tt.TransposeParams(method="runs", tile_size1=32, tile_size2=32))
    monkeypatch.setattr(kernel.prepare([x, y])[0], "new_result", None)
    kernel(x, y)
    assert_identical(y, expected)
    assert launches.names == ["tma_transpose_runs"] and any(kernel.plan.kernel.halo)
