"""Values that depend on how operations meet: promotion, Python numbers, rounding between steps, and long programs."""

import pytest
import torch
from samples import differing, operands
from support import T, assert_identical, meta, plan_of

import tma_transpose as tt
from tma_transpose.ir.problem import MAX_OPERATIONS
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
    "a mask is shifted": ([torch.bool], lambda x: x << 3),
    "a product is rounded before a sum": ([torch.float32] * 3, lambda x, y, z: x * y + z),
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


def test_the_longest_has_room_for_a_number_in_every_operation():
    assert len(plan_of(chain(MAX_OPERATIONS - 2), [meta(64, 64)]).problem.scalars) == MAX_OPERATIONS - 2


def test_a_longer_one_is_refused_before_it_is_compiled():
    assert f"the limit is {MAX_OPERATIONS}" in tt.explain(chain(MAX_OPERATIONS + 2), [meta(64, 64)]).reason
