"""`cast_transpose`."""

import pytest
import torch
from support import FP8, Guarded, assert_identical

import tma_transpose as tt


def reference(x, dtype, scale):
    limits = (torch.finfo(dtype).min, torch.finfo(dtype).max) if dtype.itemsize == 1 else (-torch.inf, torch.inf)
    cast = (x.float() * (1 if scale is None else scale)).clamp(*limits).to(dtype)
    return cast, cast.mT.contiguous()


def check(x, dtype, scale, function=tt.cast_transpose):
    for pair in zip(function(x, dtype, scale), reference(x, dtype, scale), strict=True):
        assert_identical(*pair)


@pytest.mark.parametrize(
    "dtype", [FP8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu, torch.float16], ids=str
)
@pytest.mark.parametrize("scale", [None, 300.0, "cpu", (), (1,), (80, 1), (112,)], ids=str)
def test_both_layouts_come_from_one_kernel(dtype, scale, device, launches):
    if isinstance(scale, tuple | str):
        scale = torch.tensor(0.3) if scale == "cpu" else torch.rand(scale, device=device) * 400
    check(torch.randn(2, 80, 112, device=device).bfloat16(), dtype, scale)
    assert len(launches) == 1


def test_cpu_tensors_go_through_pytorch(launches, fresh_frontends):
    check(torch.randn(5, 7) * 1000, FP8, 2.0)
    assert not launches


def test_opcheck_and_torch_compile(device, launches):
    x, scale = torch.randn(48, 80, device=device), torch.tensor(3.0, device=device)
    torch.library.opcheck(torch.ops.tma_transpose.cast_transpose, (x, torch.float16, scale, 1.0))
    launches.clear()
    backend = "inductor" if device == "cuda" else "aot_eager"
    check(x, FP8, scale, torch.compile(tt.cast_transpose, fullgraph=True, backend=backend))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("x", "dtype", "scale", "message"),
    [
        (torch.zeros(4), FP8, None, "2 or more dimensions"),
        (torch.zeros(4, 6), torch.int8, None, "to torch.int8"),
        (torch.empty(4, 6, dtype=torch.float4_e2m1fn_x2), FP8, None, "got torch.float4_e2m1fn_x2"),
        (torch.zeros(4, 6), torch.float4_e2m1fn_x2, None, "to torch.float4_e2m1fn_x2"),
        (torch.zeros(4, 6), FP8, torch.ones(4), "does not broadcast"),
        (torch.zeros(4, 6), FP8, torch.tensor(2), "floating-point tensor, not torch.int64"),
        (torch.zeros(4, 6), FP8, torch.ones(6, device="meta"), "scale is on meta"),
    ],
)
def test_bad_input_names_its_cause(x, dtype, scale, message):
    with pytest.raises(ValueError, match=message):
        tt.cast_transpose(x, dtype, scale)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_parameter_is_cast_with_no_gradient(backend, device, launches):
    weight = torch.nn.Parameter(torch.randn(48, 80, device=device))
    function = torch.compile(tt.cast_transpose, fullgraph=True, backend=backend) if backend else tt.cast_transpose
    assert not any(result.requires_grad for result in function(weight, FP8)) and len(launches) == 1


@pytest.fixture(params=["emulator", "pytorch", pytest.param("cuda", marks=pytest.mark.gpu)])
def way(request, fresh_frontends):
    """The device, and how many of our kernels a call launches there."""
    if request.param == "emulator":
        request.getfixturevalue("emulated")
    return "cuda" if request.param == "cuda" else "cpu", int(request.param != "pytorch")


@pytest.mark.parametrize("shape", [(2, 208, 336), (131, 77), (1, 1)], ids=str)
@pytest.mark.parametrize("fused", [False, True])
def test_amax_is_folded_into_its_cell_in_the_same_kernel(shape, fused, way, launches):
    (device, kernels), history = way, torch.tensor([-1.0, 0.0, 9e9], device=way[0])

    def function(x, scale):
        return tt.cast_transpose(x, FP8, scale, amax=history[1:2])

    run, seen = tt.fuse(function, strict=True) if fused else function, []
    for largest in (-7, 5, 300, torch.inf, torch.nan, 1):
        x = torch.rand(shape, device=device).bfloat16()
        x.view(-1)[torch.randint(x.numel(), ())] = largest
        seen.append(abs(largest))
        check(x, FP8, 3.0, lambda x, _, scale: run(x, scale))
        torch.testing.assert_close(
            history.cpu(), torch.tensor([-1, torch.tensor(seen).max(), 9e9]), rtol=0, atol=0, equal_nan=True
        )
    assert len(launches) == 6 * kernels


def test_a_fused_amax_is_of_the_rounded_values_inside_the_edges(device, launches):
    x, bias = (
        torch.rand(72, 200, device=device).bfloat16() / 3 - 100,
        torch.full((200,), 99.3, device=device).bfloat16(),
    )
    amax = torch.zeros((), device=device)
    found = tt.fuse(lambda x: tt.cast_transpose(x * 1.01 + bias, FP8, amax=amax), strict=True)(x)
    assert amax == (x * 1.01 + bias).abs().max() and len(launches) == 1
    assert_identical(found[1], reference(x * 1.01 + bias, FP8, None)[1])


def test_the_scale_may_be_the_cell(way, launches):
    x, cell = torch.randn(256, 256, device=way[0]), torch.tensor(0.5, device=way[0])
    assert_identical(tt.cast_transpose(x, FP8, cell, amax=cell)[0], reference(x, FP8, 0.5)[0])
    assert cell == x.abs().max() and len(launches) == way[1]


@pytest.mark.parametrize("pitches", [(144, 80), (131, 77)])
def test_out_takes_any_pitch_and_nothing_beside_it_is_written(pitches, way, launches):
    x = torch.randn(72, 128, device=way[0])
    guarded = [
        Guarded(shape, FP8, way[0], (pitch, 1)) for shape, pitch in zip(((72, 128), (128, 72)), pitches, strict=True)
    ]
    out = tuple(one.tensor for one in guarded)
    version = out[0]._version
    found = tt.cast_transpose(x, FP8, 30.0, out=out)
    for result, target, expected in zip(found, guarded, reference(x, FP8, 30.0), strict=True):
        assert result is target.tensor
        assert_identical(result.contiguous(), expected)
        target.assert_surroundings_untouched()
    assert len(launches) == way[1] and out[0]._version > version


def test_out_may_overlap_x(way, launches):
    x = torch.randn(192, 192, device=way[0]).half()
    expected = reference(x, torch.float16, 2.0)
    for pair in zip(tt.cast_transpose(x, torch.float16, 2.0, out=(torch.empty_like(x), x)), expected, strict=True):
        assert_identical(*pair)
    assert len(launches) == way[1]


@pytest.mark.parametrize("wrap", ["direct", "fuse", "compile"])
def test_pad_rounds_both_pitches_up_to_16_bytes(wrap, device, launches):
    def function(x, amax):
        return tt.cast_transpose(x, FP8, 2.0, amax=amax, pad=True)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    run = {"direct": function, "fuse": tt.fuse(function, strict=True), "compile": compiled}[wrap]
    for shape, strides in (((2, 50, 70), [(4000, 80, 1), (4480, 64, 1)]), ((3, 33, 20), [(1056, 32, 1), (960, 48, 1)])):
        x, amax = torch.randn(shape, device=device), torch.zeros(1, device=device)
        found = run(x, amax)
        assert [result.stride() for result in found] == strides and amax == x.abs().max()
        assert_identical(found[1].contiguous(), reference(x, FP8, 2.0)[1])
    assert len(launches) == 2


def test_opcheck_of_the_op_that_writes(device, launches):
    x, amax = torch.randn(48, 80, device=device), torch.zeros((), device=device)
    torch.library.opcheck(torch.ops.tma_transpose.cast_transpose_out, (x, None, 2.0, amax, x.half(), x.T.half()))
    assert launches


def test_an_empty_tensor_leaves_the_cell_alone(device):
    amax = torch.tensor(-1.0, device=device)
    assert tt.cast_transpose(torch.empty(0, 5, device=device), FP8, amax=amax)[1].shape == (5, 0) and amax == -1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, t: {"amax": torch.zeros(2)}, "amax must be a float32 tensor of one element"),
        (lambda q, t: {"amax": torch.zeros(1).half()}, "not torch.float16"),
        (lambda q, t: {"amax": 0.0}, "not a float"),
        (lambda q, t: {"amax": torch.zeros(1, device="meta")}, "amax is on meta"),
        (lambda q, t: {"amax": t.view(-1)[:4].view(torch.float32)}, r"out\[1\] and amax overlap"),
        (lambda q, t: {"out": q}, "out must be a pair"),
        (lambda q, t: {"out": (q, None)}, "out must be a pair"),
        (lambda q, t: {"out": (q, q)}, r"out\[1\] has shape"),
        (lambda q, t: {"out": (q.float(), t)}, r"out\[0\] has dtype"),
        (lambda q, t: {"out": (q, t.to("meta"))}, r"out\[1\] has device"),
        (lambda q, t: {"out": (q, q.T)}, r"out\[0\] and out\[1\] overlap"),
        (lambda q, t: {"out": (q, t[:1].expand(6, 4))}, r"out\[1\] has strides"),
        (lambda q, t: {"pad": True}, "pad=True sets the strides"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_amax_or_out_is_named_before_anything_is_written(change, message, emulated):
    q, t, amax = torch.zeros(4, 6, dtype=FP8), torch.zeros(6, 4, dtype=FP8), torch.zeros(())
    with pytest.raises(ValueError, match=message):
        tt.cast_transpose(torch.ones(4, 6), FP8, **{"out": (q, t), "amax": amax} | change(q, t))
    assert not any(tensor.float().any() for tensor in (q, t, amax))
