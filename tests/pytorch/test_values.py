"""Values that depend on how operations meet: promotion, Python numbers, rounding between steps, and long programs."""

from contextlib import suppress
from functools import partial
from itertools import product

import pytest
import torch
from samples import differing, operands, report
from support import T, assert_identical, meta
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.kernels import OWN_RENDERER
from tma_transpose.runtime.nvrtc import compile_source

E8M0 = torch.float8_e8m0fnu
# The dtypes of the inputs, and a function whose every bit is eager's.
EXACT = {
    "abs of a zero is positive": ([torch.float32], lambda x: 1 / x.abs()),
    "relu keeps a large integer": ([torch.int32], lambda x: x.relu()),
    "a sum wraps before it is compared": ([torch.int32] * 2, lambda x, y: (x + y) < x),
    "a product wraps before it is widened": ([torch.int8] * 2, lambda x, y: (x * y).long()),
    "a negation wraps before its abs": ([torch.int64], lambda x: (-x).abs() >= 0),
    "an imaginary number is true": ([torch.complex64], lambda x: x.bool()),
    "integers times floats": ([torch.int32, torch.float32], lambda i, f: i * f),
    "an integer is rounded to the half that it meets": ([torch.int32, torch.float16], lambda i, h: i - h),
    "a true division of integers": ([torch.int32] * 2, lambda i, j: i / j),
    "signed and unsigned bytes": ([torch.int8, torch.uint8], lambda s, u: s < u),
    "bytes as floats": (
        [torch.uint8, torch.int8, torch.int16],
        lambda a, b, c: a.float() / 256 + b.float() - c.float(),
    ),
    "a hash's multiplier": ([torch.int64], lambda x: x * 0x9E3779B97F4A7C15),
    "a number wraps with the bytes": ([torch.uint8], lambda x: x + 300),
    "a product is rounded before a sum": ([torch.float32] * 3, lambda x, y, z: x * y + z),
    "each half is rounded": ([torch.bfloat16] * 3, lambda x, y, z: ((x * y + z) * 0.3 - x) * -y),
    "and overflows": ([torch.float16] * 3, lambda x, y, z: (x * y - z) / y + x),
    "a half is rounded before a floor": ([torch.bfloat16], lambda x: (x * 2.75).floor()),
    "so is each half before that": ([torch.bfloat16] * 2, lambda x, y: (x * y + x - y).round()),
    "and the square within a cube": ([torch.bfloat16], lambda x: (x**3).floor()),
    "and before a comparison": ([torch.float16] * 2, lambda x, y: x * y + x > y),
    "and before an integer": ([torch.float16], lambda x: ((x * 3).nan_to_num().clamp(-9e3, 9e3) * 1.5).int()),
    "an overflow is seen": ([torch.float16] * 2, lambda x, y: (x * y).isinf()),
    "a scale of e8m0": ([torch.float32, E8M0], lambda x, s: x * s.float()),
    "an fp8 infinity is passed on": ([torch.float8_e5m2, torch.bool], lambda x, m: torch.where(m, x, -torch.inf)),
    "numbers on both sides of a choice": ([torch.bool], lambda m: torch.where(m, 1.5, 2)),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_is_eagers_to_the_bit(name, device, launches):
    dtypes, function = EXACT[name]
    inputs = [operands(dtype)[place].to(device) for place, dtype in enumerate(dtypes)]
    found = tt.fuse(lambda *xs: T(function(*xs)), strict=True)(*inputs)
    assert not differing(found.T, function(*inputs)).any() and launches.names == ["tma_transpose_tiles"]


@pytest.mark.parametrize("function", [lambda x: (x / 0.37).floor(), lambda x: x.div(0.37, rounding_mode="trunc")])
def test_a_quotient_is_rounded_where_eager_rounds_it(function, device, launches):
    x = torch.randn(64, 256, device=device).mul(40).bfloat16()
    assert_identical(tt.fuse(lambda x: T(function(x)), strict=True)(x), T(function(x)))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.int32, lambda x: x.clamp(max=2**31)),
        (torch.int8, lambda x: x.masked_fill(x > 0, 300)),
        (torch.float16, lambda x: x.masked_fill(x > 0, -1e9)),
        (torch.uint8, lambda x: torch.full_like(x, 256) + x),
        (torch.int16, lambda x: torch.add(x, x, alpha=2**20)),
        (torch.uint8, lambda x: x.clamp(min=-1)),
        (torch.int8, lambda x: x < 200),
        (torch.float16, lambda x: x.clamp(max=1e6)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does not fit")
def test_a_number_out_of_range_gets_eagers_error_or_its_value(dtype, function, device):
    x, fused = torch.arange(-128, 128, device=device).view(16, 16).to(dtype), tt.fuse(lambda x: T(function(x)))
    try:
        expected = T(function(x))
    except RuntimeError as error:
        with pytest.raises(RuntimeError, match=str(error)):
            fused(x)
    else:
        assert_identical(fused(x), expected)


def chain(length):
    def function(x):
        for step in range(length // 2):
            x = x * (1 + step % 3 / 64) + 0.25
        return T(x)

    return function


def test_a_long_program_is_right(device, launches):
    x = torch.randn(48, 64, device=device)
    assert_identical(tt.fuse(chain(800), strict=True)(x), chain(800)(x))
    assert len(launches) == 1


def test_a_long_program_is_compiled_once_not_for_each_element():
    plan = tt.explain(chain(400), [meta(4096, 4096)]).plan
    ptx = compile_source(OWN_RENDERER.render(plan.kernel, plan.gpu).text, plan.gpu.capability).ptx
    assert ptx.count("mul.rn.f32") == 200


def test_kahan_summation_keeps_its_compensation(device, launches):
    def function(total, update):
        return T(update - ((total + update) - total))

    total, update = (
        torch.randn(2, 48, 64, device=device) * torch.tensor([1, 1e-3], device=device)[:, None, None]
    ).bfloat16()
    assert_identical(found := tt.fuse(function, strict=True)(total, update), function(total, update))
    assert found.any() and len(launches) == 1


def test_glu_is_rounded_once(device, launches):
    x = torch.randn(256, 512, dtype=torch.bfloat16, device=device)
    assert (tt.fuse(lambda x: T(F.glu(x)), strict=True)(x) != F.glu(x).T).float().mean() < 1e-3 and len(launches) == 1


BINARY = "add sub mul div floor_divide fmod remainder pow maximum atan2 lt eq"
WITH_A_NUMBER = {
    **{name: getattr(torch, name) for name in BINARY.split()},
    **{mode: partial(torch.div, rounding_mode=mode) for mode in ("trunc", "floor")},
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "kind", [float, partial(torch.tensor, dtype=torch.float32), partial(torch.tensor, dtype=torch.float64)]
)
def test_a_number_or_a_scalar_on_the_cpu_is_read_as_a_gpu_reads_it(dtype, kind, launches):
    def function(x, number, cases):
        return [T(WITH_A_NUMBER[name](*(x, number)[::order])) for name, order in cases]

    x = torch.cat([operands(dtype)[0], torch.arange(1.0, 1025.0).view(16, 64), torch.full((16, 64), 0.3)]).to(
        "cuda", dtype
    )
    failures = []
    for number in map(kind, (0.3, 0.001, -3.0)):
        expected = {}
        for case in product(WITH_A_NUMBER, (1, -1)):
            with suppress(RuntimeError, TypeError):  # eager takes no number there
                expected[case] = function(x, number, [case])[0]
        for (case, wanted), found in zip(expected.items(), tt.fuse(function)(x, number, list(expected)), strict=True):
            wrong = differing(found, wanted, 4 * (case[0] in ("pow", "atan2")))
            failures += report(f"{case} {number}", wrong, found, wanted, [x.T])
    assert not failures and len(launches) >= 3, "\n".join(failures)


def test_what_dynamo_takes_for_an_error_is_eagers(device, launches):
    mask = torch.rand(32, 48, device=device) > 0.5
    assert torch.equal(tt.fuse(lambda x: (x << 3).T.contiguous())(mask), mask.T * 8) and not launches
