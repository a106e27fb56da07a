"""`quantize`, bit for bit against the reference of quantizing.py."""

import math

import pytest
import torch
from emulator import EmulatorFault
from quantizing import BLOCKS, assert_same, awkward, reference
from support import FP8, meta

import tma_transpose as tt
from tma_transpose.ir.problem import dense_strides
from tma_transpose.pytorch.quantize_checks import checked_recipe
from tma_transpose.pytorch.quantize_in_torch import quantize_in_torch

each_block = pytest.mark.parametrize("block", BLOCKS, ids=str)
E5M2 = torch.float8_e5m2
FEW_ROWS = [((1, 128), (1, 128)), ((1, 128), (2, 49, 648))]


def passes(block):
    return ["tma_transpose_clear", "tma_transpose_measure"] * isinstance(block, str) + ["tma_transpose_quantize"]


@pytest.fixture(params=["emulator", "pytorch", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(request, launches, fresh_frontends):
    """On each way that a call can take. It moves the tensors there, and asserts which kernels ran."""
    if request.param == "emulator":
        request.getfixturevalue("emulated")

    def run(x, block, *arguments, view=lambda x: x, offsets=None, kernels=None, **options):
        device = "cuda" if request.param == "cuda" else "cpu"
        x, offsets = view(x.to(device)), offsets and torch.tensor(offsets, dtype=torch.int32, device=device)
        launches.clear()
        found = tt.quantize(x, block, *arguments, offsets=offsets, **options)
        assert launches.names == ((kernels or passes(block)) if x.numel() and request.param != "pytorch" else [])
        assert_same(found, reference(x, block, *arguments, offsets=offsets, **options))
        return found

    return run


@each_block
@pytest.mark.parametrize("shape", [(256, 384), (2, 131, 645)], ids=str)
def test_each_recipe(block, shape, check):
    for _ in range(3):
        check(awkward(shape, torch.bfloat16), block)


@each_block
def test_other_dtypes_and_powers_of_two(block, check):
    check(awkward((136, 264), torch.float16), block, E5M2, power_of_two=True, amax_floor=0)
    check(awkward((130, 260), torch.float32), block, layouts="transposed", amax_floor=0.5)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT,
        lambda x: x[1:, 3:-2, 1:],
        lambda x: x[:, ::2, ::3],
        lambda x: x[:, :1].expand(3, 130, 144),
        lambda x: x.transpose(0, 1)[:5],
        lambda x: x.view(3, 2, 68, 144).transpose(0, 1)[..., :1],
    ],
    ids=["column-major", "offset", "steps", "expanded", "batch inside", "one column"],
)
def test_any_strides(view, check):
    check(awkward((3, 136, 144), torch.bfloat16), (1, 128), view=view)


@each_block
def test_pad_to_adds_zero_rows(block, check):
    x = awkward((123, 136), torch.bfloat16, finite=True)
    assert check(x, block, pad_to=48).data_t.shape == (136, 144)
    assert check(x, block, pad_to=400).data.shape == (400, 136)


@pytest.mark.parametrize("shape", [(2, 256, 256), (130, 170)], ids=str)
def test_blackwells_swizzle(shape, check):
    check(awkward(shape, torch.bfloat16), (1, 32), swizzle=True)


@pytest.mark.parametrize("block", ["tensor", "row"])
def test_no_scale_spans_two_groups(block, check):
    x = awkward((300, 136), torch.bfloat16, finite=True)
    for ends in ([300], [0, 1, 1, 128, 133, 299, 300, 300], [16, 256, 280], [0, 0]):
        found = check(x, block, offsets=ends)
        assert found.scale_t.shape == (len(ends), 136 if block == "row" else 1, 1)
    check(awkward((136, 300), torch.bfloat16), block, view=torch.t, offsets=[7, 200, 300], pad_to=16)


@each_block
@pytest.mark.parametrize("shape", [(0, 130), (130, 0), (0, 5, 7), (2, 0, 0)], ids=str)
def test_empty_tensors(block, shape, check):
    check(torch.empty(shape), block, pad_to=16, swizzle=block == (1, 32))
    if isinstance(block, str) and len(shape) == 2:
        check(torch.empty(shape), block, offsets=[0, shape[0]])


@each_block
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_or_an_infinity_spoils_only_its_own_scales(block, bad, check):
    x = torch.randn(256, 384, dtype=torch.bfloat16)
    x[130, 40] = -bad
    found = check(x, block)
    places = {"tensor": (0, 0, 0, 0), "row": (130, 0, 40, 0), (1, 128): (130, 0, 40, 1), (128, 128): (1, 0, 0, 1)}
    spoilt = [(~scale.float().isfinite()).nonzero().flatten().tolist() for scale in (found.scale, found.scale_t)]
    assert (*spoilt[0], *spoilt[1]) == places.get(block, (130, 1, 40, 4))


@each_block
@pytest.mark.parametrize("floor", [0, 1e-45, 1e-12, 3e38])
def test_zeros_give_zeros_and_a_finite_scale_with_any_floor(block, floor, check):
    data, scale, data_t, scale_t = check(torch.zeros(256, 384, dtype=torch.bfloat16), block, amax_floor=floor)
    assert not data.float().any() and not data_t.float().any()
    assert all(bool((found.float().isfinite() & (found.float() > 0)).all()) for found in (scale, scale_t))


def test_the_scales_have_the_strides_and_the_padding_that_gemms_want(check):
    x = awkward((2, 131, 645), torch.bfloat16)
    _, scale, _, scale_t = check(x, (1, 128))
    assert (scale.stride(), scale_t.stride()) == ((6 * 132, 1, 132), (2 * 648, 1, 648))
    _, scale, _, scale_t = check(x, (128, 128))
    assert (scale.stride(), scale_t.stride()) == ((16, 8, 1), (24, 4, 1))
    assert bool((scale.as_strided((2, 2, 8), scale.stride())[..., 6:] == 1).all())
    assert bool((scale_t.as_strided((2, 6, 4), scale_t.stride())[..., 2:] == 1).all())
    assert all(part.is_contiguous() for block in ("tensor", "row", (1, 32)) for part in check(x, block))


@each_block
@pytest.mark.parametrize("shape", [(64, 64), (1, 130), (128, 1)], ids=str)
def test_pytorchs_path_has_the_kernels_strides_along_axes_of_size_1(block, shape):
    x = torch.randn(shape)
    stored = quantize_in_torch(x, checked_recipe(block, FP8, "both", False, 1, False), 0.0, None, ())
    assert [part.stride() for part in stored] == [dense_strides(part.shape) for part in stored]


def test_a_worked_example(check):
    data, scale, data_t, scale_t = check(torch.tensor([[1.0, -7.0], [0.5, 0.25]]), "row")
    assert (data.float().tolist(), scale.tolist()) == ([[64, -448], [448, 224]], [[1 / 64], [pytest.approx(0.5 / 448)]])
    assert data_t.float().tolist() == [[448, 224], [-448, 16]] and scale_t[1] == 1 / 64


@pytest.mark.parametrize(
    ("block", "shape"),
    [
        *(("row", (*batch, size)) for *batch, size in ((3, 5, 8), (37, 136), (5, 1000), (2, 3, 4104), (2, 32768))),
        *FEW_ROWS,
    ],
    ids=str,
)
def test_the_plain_layout_alone_takes_one_read(block, shape, check):
    lines = ["tma_transpose_quantize_lines"]
    check(awkward(shape, torch.bfloat16), block, layouts="plain", kernels=lines)
    check(awkward(shape, torch.float32), block, E5M2, layouts="plain", pad_to=6, power_of_two=True, kernels=lines)


def test_rows_that_are_too_long_or_ragged_for_that_take_two(check):
    for shape in ((2, 32776), (9, 130)):
        check(awkward(shape, torch.bfloat16), "row", layouts="plain")


@pytest.mark.parametrize(
    ("rows", "ends", "pad_to"),
    [(512, [128, 128, 512], 1), (512, [0, 256], 1), (389, [256, 389, 389], 1), (300, [128, 300], 256), (5, [5], 16)],
    ids=str,
)
def test_each_experts_blocks_of_128_are_a_matrix_of_their_own(rows, ends, pad_to, check):
    check(awkward((rows, 200), torch.bfloat16), (1, 128), offsets=ends, pad_to=pad_to)
    check(awkward((136, rows), torch.float32), (1, 128), view=torch.t, offsets=ends, layouts="transposed")


@pytest.mark.parametrize("way", ["emulator", "pytorch"])
def test_offsets_that_would_cut_a_block_of_128_fail(way, request):
    request.getfixturevalue("emulated" if way == "emulator" else "fresh_frontends")
    error, message = (EmulatorFault, "device-side assert") if way == "emulator" else (RuntimeError, "multiple of 128")
    for ends in ([100, 256], [128, 200]):
        with pytest.raises(error, match=message):
            tt.quantize(torch.ones(256, 128), (1, 128), offsets=torch.tensor(ends, dtype=torch.int32))


@each_block
def test_vmap_gives_the_batched_result(block, device, launches):
    x = awkward((3, 131, 136), torch.bfloat16, device)
    found = torch.vmap(lambda x: tt.quantize(x, block), 1)(x.transpose(0, 1))
    assert_same(tt.Quantized(*found), reference(x, block))
    assert launches.names == passes(block)


def test_vmap_takes_offsets_for_each_matrix(device):
    x, ends = awkward((2, 131, 136), torch.bfloat16, device), torch.tensor([[5, 131], [70, 99]]).int().to(device)
    found = torch.vmap(lambda x, ends: tt.quantize(x, "row", offsets=ends))(x, ends)
    for place in range(2):
        assert_same(tt.Quantized(*(part[place] for part in found)), reference(x[place], "row", offsets=ends[place]))


@each_block
def test_opcheck(block, device, launches):
    name = block if isinstance(block, str) else "{}x{}".format(*block)
    offsets = torch.tensor([40, 131], dtype=torch.int32, device=device) if name == "row" else None
    fields = name, "float8_e4m3fn", "both", name == "1x32", 16, name == "1x32", "all"
    torch.library.opcheck(
        torch.ops.tma_transpose.quantize, (torch.randn(131, 136, device=device), 0.1, offsets, [], *fields)
    )
    assert launches


@each_block
def test_one_graph_of_torch_compile_serves_many_shapes(block, device, launches):
    """Scales that need no padding are contiguous, for which torch makes a second graph."""

    def function(x, offsets):
        return tt.quantize(x + x, block, pad_to=16, swizzle=block == (1, 32), offsets=offsets)

    torch.compiler.reset()
    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for place, shape in enumerate([(300, 648), (651, 776), (272, 1152)]):
        x = awkward(shape, torch.bfloat16, device).requires_grad_()
        offsets = torch.tensor([7, 200, shape[0]], dtype=torch.int32, device=device) if block == "row" else None
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            found = compiled(x, offsets)
        assert launches.names == passes(block) and not any(part.requires_grad for part in found)
        assert_same(found, expected := function(x, offsets))
        assert [part.stride() for part in found] == [part.stride() for part in expected]


@pytest.mark.gpu
@each_block
def test_a_captured_graph_follows_x_and_the_offsets(block, launches):
    x, graph = torch.full((300, 264), 1e9, device="cuda"), torch.cuda.CUDAGraph()
    offsets = torch.tensor([100, 300], dtype=torch.int32, device="cuda") if isinstance(block, str) else None
    with torch.cuda.graph(graph):  # a capture fails if the host waits for the GPU
        found = tt.quantize(x, block, offsets=offsets)
    for _ in range(2):
        x.copy_(torch.randn_like(x) * x.std().clamp(max=1) + 0.1)
        if offsets is not None:
            offsets[0] += 33
        graph.replay()
        assert_same(found, reference(x, block, offsets=offsets))
    assert launches.names == passes(block)


@pytest.mark.gpu
@each_block
def test_memory_is_the_results_and_scratch_no_larger_than_the_scales(block, launches):
    x = torch.randn(1024, 2048, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = tt.quantize(x, block)
    kept, scales = torch.cuda.memory_allocated() - before, 2 * 512 + found.scale.nbytes + found.scale_t.nbytes
    assert kept <= 2 * x.numel() + scales and torch.cuda.max_memory_allocated() - before <= kept + scales and launches


@pytest.mark.gpu
def test_more_elements_than_32_bits_count(launches):
    x = torch.randn(128, 2**15, dtype=torch.bfloat16, device="cuda")
    found = tt.quantize(x.expand(513, -1, -1), (1, 128))
    assert_same(tt.Quantized(*(part[-1] for part in found)), reference(x, (1, 128)))
    assert launches[0].kernel.wide_indices


@pytest.mark.gpu
@pytest.mark.parametrize("block", ["1x128", "128x128"])
def test_torchaos_kernels_give_the_same_bits(block, launches):
    from tma_transpose.perf.quantize_peers import in_torchao

    pytest.importorskip("torchao")
    x = awkward((512, 640), torch.bfloat16, "cuda", finite=True)
    assert_same(tt.quantize(x, (1, 128) if block == "1x128" else (128, 128)), in_torchao(x, block)(x))
    assert launches


def test_torchao_swizzles_as_we_do(device, launches):
    to_blocked = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    x = torch.randn(130, 170, device=device).mul(3).exp().bfloat16()
    plain, swizzled = (tt.quantize(x, (1, 32), swizzle=swizzle).scale.view(torch.uint8) for swizzle in (False, True))
    assert torch.equal(to_blocked(plain).flatten(), swizzled) and len(launches) == 2


ENDS = torch.tensor([2, 4], dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({"block": block}, "block=") for block in ("rows", "1x128", (1, 64), (128, 1), (1, 0), 128, None)),
        *(({"dtype": dtype}, "dtype=") for dtype in (torch.float16, torch.float8_e4m3fnuz, "e4m3")),
        *(({"pad_to": count}, "pad_to=") for count in (0, -16, 1.5, None)),
        *(({"amax_floor": floor}, "amax_floor=") for floor in (-1, math.nan, math.inf, 1e39, None)),
        ({"layouts": "all"}, "layouts="),
        ({"swizzle": True}, r"needs block=\(1, 32\)"),
        ({"x": torch.zeros(4)}, "2 or more dimensions"),
        ({"x": torch.zeros(4, 4).double()}, "x has dtype torch.float64"),
        ({"x": torch.zeros(4, 4).to_sparse()}, "sparse"),
        ({"offsets": ENDS, "block": (128, 128)}, "offsets apply to"),
        ({"offsets": ENDS, "x": torch.zeros(2, 4, 4)}, "offsets divide the rows of one matrix"),
        *(({"offsets": ends}, "offsets must be an int32") for ends in (ENDS.long(), ENDS[None], ENDS[:0], [2, 4])),
        ({"offsets": ENDS.to("meta")}, "offsets are on meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(change, message, emulated, launches):
    with pytest.raises(ValueError, match=message):
        tt.quantize(**{"x": torch.zeros(4, 4), "block": "row", "dtype": FP8} | change)
    assert not launches


@each_block
@pytest.mark.parametrize("gpu", ["h100", "gb200"])
def test_explain_shows_its_passes_and_no_bank_conflict(block, gpu):
    shape, dtype = ((4096, 4096), torch.bfloat16) if gpu == "h100" else ((4095, 4097), torch.float32)
    found = tt.explain(lambda x: tt.quantize(x, block), [meta(*shape, dtype=dtype)], gpu=gpu)
    assert found.params.method == "blocks" and found.bank_conflict_ways == 1 and "pass 1" in found.bank_map()
    assert all(name in str(found) for name in passes(block)) and "fp8 data" in found.to_json()


def test_parameters_of_other_kernels_are_refused():
    with pytest.raises(tt.InvalidParams, match="no use for tile_size1=64"):
        tt.explain(lambda x: tt.quantize(x, "row"), [meta(256, 256)], tt.TransposeParams(tile_size1=64))
    with pytest.raises(tt.InvalidParams, match="nothing is quantized"):
        tt.explain(lambda x: x.T.contiguous(), [meta(256, 256)], tt.TransposeParams(method="blocks"))
