"""Every operation in every dtype, against eager PyTorch, on the values of samples.py.

The kernels follow eager's GPU kernels. In the emulator the reference is eager's CPU kernels, which differ in places.
"""

import inspect

import pytest
import torch
from samples import ALL_DTYPES, differing, is_inexact, operands, report, saturated
from support import FP8, T, meta, plan_of
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.ir.analysis import Analysis, Result
from tma_transpose.ir.expressions import Expressions, TensorInfo
from tma_transpose.ir.operations import OPERATIONS, result_dtype
from tma_transpose.ir.problem import dense_strides
from tma_transpose.pytorch.fusing.recording.pointwise import SPELLINGS
from tma_transpose.pytorch.fusing.recording.translation import POINTWISE
from tma_transpose.runtime.call import Call
from tma_transpose.runtime.signature import dtype_name, info_of, signature
from tma_transpose.targets import analyze_target

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support", "ignore:Casting complex values")


def taking(count, function):
    return {1: lambda x: function(x), 2: lambda x, y: function(x, y)}[count]


def unary(names, module=torch):
    return {name: taking(1, getattr(module, name)) for name in names.split()}


def binary(names):
    return {name: taking(2, getattr(torch, name)) for name in names.split()}


EXACT = {
    **unary("neg abs sign relu floor ceil round trunc frac nan_to_num bitwise_not logical_not"),
    **unary("isnan isinf isposinf isneginf signbit"),
    **binary("add sub mul div fmod remainder maximum minimum fmax fmin gcd eq ne lt le gt ge"),
    **binary("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"),
    **binary("logical_and logical_or logical_xor"),
    "conj": lambda x: x.conj_physical(),
    "swapped parts": lambda x: torch.complex(x.clone().imag, x.clone().real),
    "x << y": lambda x, y: x << y,
    "x >> y": lambda x, y: x >> y,
    "x << 3": lambda x: x << 3,
    "x >> 3": lambda x: x >> 3,
    "x & 77": lambda x: x & 77,
    "x + 3": lambda x: x + 3,
    "x * 0.1": lambda x: x * 0.1,
    "3 - x": lambda x: 3 - x,
    "x % 7": lambda x: x % 7,
    "x % -0.3": lambda x: x % -0.3,
    "x > 0.1": lambda x: x > 0.1,
    "x == 3": lambda x: x == 3,
    "x ** 1": lambda x: x**1,
    "x ** 0": lambda x: x**0,
    "where": lambda x, y, z: torch.where(z.bool(), x, y),
    "masked_fill": lambda x, y: x.masked_fill(y.bool(), 1),
    "clamp": lambda x, y, z: x.clamp(y, z),
    "clamp to numbers": lambda x: x.clamp(1, 20),
    "clamp_min": lambda x: x.clamp_min(0.1),
    "clamp_max": lambda x, y: x.clamp_max(y),
    "hardtanh": lambda x: F.hardtanh(x, 0, 6),
    "threshold": lambda x: F.threshold(x, 2, 7),
    "nan_to_num to numbers": lambda x: x.nan_to_num(1.5, 2.5, -3.5),
    "truncating div": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
}
CLOSE = {
    **unary("sgn reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh"),
    **unary("asin acos atan asinh acosh atanh erf erfc erfinv lgamma sigmoid"),
    **unary("silu gelu elu selu softplus mish hardsigmoid hardswish leaky_relu", F),
    **binary("atan2 pow floor_divide"),
    **{f"x ** {n}": lambda x, n=n: x**n for n in (2, 3, 5, 0.5, -0.5, -1, -2, 1.5)},
    "2 ** x": lambda x: 2**x,
    "x / 3": lambda x: x / 3,
    "x // 7": lambda x: x // 7,
    "x * 2j": lambda x: x * 2j,
    "flooring div": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "add with alpha": lambda x, y: torch.add(x, y, alpha=2),
    "sub with alpha": lambda x: torch.sub(x, 2, alpha=3),
    "rsub with alpha": lambda x, y: torch.rsub(x, y, alpha=2),
    "addcmul": lambda x, y, z: torch.addcmul(x, y, z),
    "addcmul with value": lambda x, y, z: torch.addcmul(x, y, z, value=2),
    "lerp": lambda x, y, z: x.lerp(y, z),
    "lerp by a number": lambda x, y: x.lerp(y, 0.75),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "softplus with beta": lambda x: F.softplus(x, 2, 5),
}
CASES = EXACT | CLOSE
DIVISIONS = ("fmod", "remainder", "floor_divide", "truncating div", "flooring div")
COMPOUND = (
    "add with alpha",
    "sub with alpha",
    "rsub with alpha",
    "addcmul",
    "addcmul with value",
    "lerp",
    "lerp by a number",
)
ZEROS_OPEN_ON_THE_CPU = ("relu", "maximum", "minimum", "fmax", "fmin", "clamp", "clamp_max", "hardtanh", "hardsigmoid")
WRONG_ON_THE_CPU = ("sinh", "cosh", "erf", "x ** 0.5", "x ** -0.5")  # at the extremes, in dtypes under float64
# There eager overflows or underflows on its way to a result in range, or takes 1/6 from a float32.
WRONG_ON_THE_GPU = {
    **dict.fromkeys(
        (torch.complex64, torch.complex128), ("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "atan", "atanh")
    ),
    torch.float16: ("x ** -2",),
    torch.float64: ("hardsigmoid", "hardswish"),
}
GROUP = 30  # outputs of one kernel


def arguments_of(name, inputs):
    parameters = inspect.signature(CASES[name]).parameters.values()
    taken = inputs[: sum(parameter.default is parameter.empty for parameter in parameters)]
    # Eager leaves these integer divisions undefined, and traps on them on the CPU. The last input has neither.
    return [inputs[0], inputs[-1]] if name in DIVISIONS and not is_inexact(inputs[0].dtype) else taken


def with_gaps(x):
    """Such a CPU tensor misses the vectorised kernels, which are wrong at the extremes."""
    return torch.stack([x, x], -1)[..., 0] if x.is_cpu else x


def eager_results(inputs):
    inputs = [with_gaps(x) for x in inputs]
    results = {}
    for name, case in CASES.items():
        try:
            results[name] = case(*arguments_of(name, inputs))
        except (RuntimeError, TypeError):
            continue  # eager does not have it for this dtype
        if name in ("abs", "mul", "x * 0.1", "x ** 1") and inputs[0].is_floating_point() and inputs[0].itemsize == 1:
            results[name] = saturated(case(*arguments_of(name, [x.float() for x in inputs])), inputs[0].dtype)
        if name in WRONG_ON_THE_CPU and inputs[0].is_cpu and not inputs[0].is_complex():
            results[name] = case(inputs[0].double()).to(results[name].dtype)
        if name == "sigmoid" and inputs[0].is_cpu and inputs[0].is_complex():
            results[name][(-inputs[0]).exp().isinf()] = 0  # a NaN, where both parts overflow
        if name == "sgn" and inputs[0].is_cpu and inputs[0].is_complex():  # it overflows on subnormals
            z = inputs[0].to(torch.promote_types(inputs[0].dtype, torch.complex64))
            parts = (torch.view_as_real(z) / z.abs()[..., None]).where(z[..., None] != 0, 0)
            results[name] = torch.view_as_complex(parts.contiguous()).to(inputs[0].dtype)
        if name in WRONG_ON_THE_GPU.get(inputs[0].dtype, ()):
            results[name] = case(with_gaps(inputs[0].cpu())).to(inputs[0].device)
    return results


def all_of(inputs, holds):
    return torch.stack([holds(torch.view_as_real(x.cdouble()).abs()).all(-1) for x in inputs]).all(0)


def wrong_elements(name, found, expected, taken):
    is_moderate = all_of(taken, lambda size: (size == 0) | ((size > 1e-3) & (size < 15)))
    is_complex, signed_zeros = (
        found.is_complex() or taken[0].is_complex(),
        not (found.is_cpu and name in ZEROS_OPEN_ON_THE_CPU),
    )
    if name in EXACT and not (is_complex and name in ("abs", "mul", "div", "x * 0.1")):
        return differing(found, expected, signed_zeros=signed_zeros)
    if name in COMPOUND and is_inexact(found.dtype) and (is_complex or found.is_cpu):
        # Their products are rounded or fused as each compiler likes, so the error is one of the largest product.
        return differing(found, expected, 4, 2 * 15**2, signed_zeros=False) & is_moderate
    if not is_complex:
        # 1 + erf(x) cancels, and lgamma has roots, so their error is one of a result near 1.
        return differing(found, expected, 4, float("gelu" in name or name == "lgamma"), signed_zeros)
    if "**" in name or name == "pow":  # exp(y * log(x)) multiplies the error of the logarithm
        return differing(found, expected, 128, signed_zeros=False) & is_moderate & expected.cdouble().isfinite()
    # Eager's own log1p and acos fail beside subnormal parts.
    least = 2 * torch.finfo(found.dtype).tiny * (name in ("log1p", "acos"))
    is_normal = all_of(taken, lambda size: (size == 0) | ((size >= least) & size.isfinite()))
    both_overflow = ~found.cdouble().isfinite() & ~expected.cdouble().isfinite()
    return differing(found, expected, 16, signed_zeros=False) & is_normal & ~both_overflow


ONE_OF_EACH_KIND = (torch.bool, torch.int32, torch.bfloat16, torch.complex64)


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(dtype, marks=[] if dtype in ONE_OF_EACH_KIND else pytest.mark.long) for dtype in ALL_DTYPES],
    ids=dtype_name,
)
def test_each_operation_gives_eagers_values(dtype, device, launches):
    inputs = operands(dtype)
    divisors = inputs[1].long() if not is_inexact(dtype) else torch.ones(inputs[1].shape)
    inputs = [x.to(device) for x in (*inputs, divisors.masked_fill((divisors == 0) | (divisors == -1), 3).to(dtype))]
    expected, failures = eager_results(inputs), []
    if dtype == torch.bool:  # Dynamo takes these for errors, so Python runs them
        expected = {name: x for name, x in expected.items() if name not in ("x << 3", "x >> 3")}
    groups = [list(expected)[start : start + GROUP] for start in range(0, len(expected), GROUP)]
    for names in groups:
        fused = tt.fuse(lambda *xs, names=names: [T(CASES[n](*arguments_of(n, xs))) for n in names], strict=True)
        for name, found in zip(names, fused(*inputs), strict=True):
            taken = arguments_of(name, inputs)
            wrong = wrong_elements(name, found.T, expected[name], taken)
            failures += report(name, wrong, found.T, expected[name], taken)
    assert not failures, "\n".join(failures)
    assert launches.names == ["tma_transpose_tiles"] * len(groups) and len(expected) >= 5


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=dtype_name)
def test_each_cast_gives_eagers_values(dtype, device, launches):
    (x,) = (x.to(device) for x in operands(dtype, 1))
    failures = []
    for target, found in zip(
        ALL_DTYPES, tt.fuse(lambda x: [T(x.to(d)) for d in ALL_DTYPES], strict=True)(x), strict=True
    ):
        expected = x if target == dtype else saturated(x, target)
        wrong = differing(found.T, expected)
        if is_inexact(dtype) and not is_inexact(target) and target != torch.bool and device == "cpu":
            # Out of range, C++ defines no result, and a CPU gives another than a GPU.
            real = x.cdouble().real
            wrong &= (real >= torch.iinfo(target).min) & (real < torch.iinfo(target).max)
        failures += report(str(target), wrong, found.T, expected, [x])
    assert not failures, "\n".join(failures)
    assert len(launches) == 1


def test_silu_is_eagers_to_the_bit_on_every_bfloat16(device, launches):
    x = torch.arange(2**16, device=device).to(torch.int16).view(torch.bfloat16).view(256, 256)
    assert not differing(tt.fuse(lambda x: T(F.silu(x)), strict=True)(x).T, F.silu(with_gaps(x))).any()
    assert "bfloat_silu" in {step.op for step in launches[0].problem.program.steps}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_gelu_is_within_a_unit_on_every_half(dtype, device, launches):
    """Or, where 1 + erf(x) cancels, within eager's own error of one float32 step."""
    x = torch.arange(2**16, device=device).to(torch.int16).view(dtype).view(256, 256)
    found, wide = tt.fuse(lambda x: T(F.gelu(x)), strict=True)(x).T, x.float()
    expected = (wide * 0.5 * (1 + (wide * 0.5**0.5).erf())).to(dtype) if x.is_cpu else F.gelu(x)
    is_cancelled = (x < -4) & (x > -6) & ((found.float() - expected).abs() <= wide.abs() * 2**-24)
    assert not (differing(found, expected, 1) & ~is_cancelled).any() and differing(found, expected).sum() < 300
    assert "half_gelu" in {step.op for step in launches[0].problem.program.steps}


@pytest.mark.parametrize("after", [lambda x: tt.quantize(x, (1, 128)), lambda x: T(x > 0.3), lambda x: T(x.to(FP8))])
def test_gelu_keeps_eagers_erf_where_a_last_bit_counts(after):
    plan = plan_of(lambda x: after(F.gelu(x) * 2), [meta(256, 256, dtype=torch.bfloat16)])
    assert {step.op for step in plan.problem.program.steps} & {"erf", "half_gelu"} == {"erf"}


# No function of PyTorch reaches these as one operation. Fusions of nvFuser do.
ONLY_IN_THE_TABLE = {
    "clamp": torch.clamp,
    "nextafter": torch.nextafter,
    "erfcinv": lambda x: torch.special.ndtri(x.double() / 2).div(-(2**0.5)).add(0.0).to(x.dtype),
    **{name: getattr(torch, name) for name in ("isfinite", "isreal")},
}


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float64, torch.complex64], ids=dtype_name)
def test_the_operations_that_only_fusions_reach(dtype, device, launches):
    inputs, expressions = [x.to(device) for x in operands(dtype)], Expressions()
    loads = [expressions.load(place, info_of(signature(x))) for place, x in enumerate(inputs)]
    kind = "complex" if dtype.is_complex else "float" if dtype.is_floating_point else "int"
    names, shape, stores = [n for n in ONLY_IN_THE_TABLE if kind in OPERATIONS[n].cuda], tuple(inputs[0].shape), []
    for name in names:
        value = expressions.apply(name, loads[: OPERATIONS[name].arity], result_dtype(name, dtype_name(dtype)), shape)
        stores.append((value, TensorInfo(shape, dense_strides(shape, (1, 0)), expressions.dtype(value))))
    analysis = Analysis(expressions.problem(stores), tuple(Result(tensor) for _, tensor in stores))
    failures = []
    for name, found in zip(names, Call(analysis, inputs[0].device)(inputs), strict=True):
        expected = ONLY_IN_THE_TABLE[name](*inputs[: OPERATIONS[name].arity])
        wrong = differing(found, expected, 8 * (name == "erfcinv"), signed_zeros=name not in ("clamp", "erfcinv"))
        if name == "erfcinv":
            wrong &= inputs[0].abs() >= torch.finfo(dtype).tiny  # halving a subnormal would round it
        failures += report(name, wrong, found, expected, inputs)
    assert not failures, "\n".join(failures)
    assert len(launches) == 1


ROUGH = {"rough_exp": torch.exp, "rough_div": torch.div, "rough_reciprocal": torch.reciprocal}


@pytest.mark.parametrize("name", ROUGH)
def test_those_for_inductors_graphs_are_near_eagers(name, device, launches):
    x = torch.cat([torch.randn(1018) * 20, torch.tensor([0, -0.0, torch.inf, -torch.inf, torch.nan, 1e38])]).to(device)
    inputs, expressions = [x, x.roll(3)][: OPERATIONS[name].arity], Expressions()
    loads = [expressions.load(place, info_of(signature(one))) for place, one in enumerate(inputs)]
    value, tensor = expressions.apply(name, loads, "float32", (1024,)), info_of(signature(x))
    (found,) = Call(Analysis(expressions.problem([(value, tensor)]), (Result(tensor),)), x.device)(inputs)
    torch.testing.assert_close(found, ROUGH[name](*inputs), rtol=1e-5, atol=2e-38, equal_nan=True)
    assert len(launches) == 1


@pytest.mark.long
def test_the_cases_reach_every_operation_and_every_spelling(monkeypatch):
    reached = {*ONLY_IN_THE_TABLE, *ROUGH}

    def noting(name, spelling):
        return lambda *args, **kwargs: (reached.add(f"aten.{name}"), spelling(*args, **kwargs))[1]

    for name, spelling in SPELLINGS.items():
        monkeypatch.setitem(POINTWISE, name, noting(name, spelling))
    for dtype in (torch.int32, torch.float32, torch.bfloat16, torch.complex64):
        inputs = [torch.ones(8, 8, dtype=dtype) for _ in range(4)]
        for name in eager_results(inputs):
            problem = analyze_target(lambda *xs, n=name: T(CASES[n](*arguments_of(n, xs))), inputs)[0].problem
            reached |= {step.op for step in problem.program.steps}
    assert {*OPERATIONS, *(f"aten.{name}" for name in SPELLINGS)} - reached == set()
