"""Each run of our operations is a kernel, and PyTorch does the rest, in order."""

import inspect
import json
from functools import reduce
from itertools import accumulate

import numpy as np
import pytest
import torch
from functions import facts_of
from support import FP8, T, agrees_with_eager, assert_identical, meta
from torch import nn
from torch.nn import functional as F

import tma_transpose as tt
from tma_transpose.ir.expressions import Expressions
from tma_transpose.ir.problem import MAX_OPERATIONS
from tma_transpose.targets import survey


def across_a_norm(x, y):
    statistics = torch.zeros(48, device=x.device), torch.ones(48, device=x.device)
    before = T(y - statistics[0])
    F.batch_norm(x + 9, *statistics, training=True)
    return before * 2 + statistics[0]


def in_two_modes(x, y):
    start = x * 2 + 1
    with torch.autocast(x.device.type, torch.bfloat16), torch.no_grad():
        return (T(x + y) @ start).float().exp2() * 0.5, T(start)


# Each with its count of kernels.
SPLIT = {
    "on both sides of a product": (lambda x, y: T((T(x.roll(3, 0) * 2) @ y).relu()), 2),
    "past a product": (lambda x, y: F.silu(x @ y) * (y @ x), 1),
    "past a mean": (lambda x, y: T(x * 2 - y.mean(0)), 1),
    "around a mean": (lambda x, y: (z := (x + y).double()) * (z.square().mean(-1, keepdim=True) + 1).rsqrt(), 2),
    "around a branch on a value": (lambda x, y: T(z + 1) if (z := T(x * y)).sum() > 0 else T(z - 1), 2),
    "not past what writes in secret": (across_a_norm, 2),
    "in two modes": (in_two_modes, 3),
    "after quantize": (lambda x, y: T(tt.quantize(x * y, (1, 128)).data.float() + 1), 2),
    "after an empty slice": (lambda x, y: (tt.quantize(x[5:5], (1, 128)).data.float(), T(y)), 1),
    "one operation that eager does at full speed": (lambda x, y: [x + y, (x @ y).relu(), torch.cat([x.T @ y] * 2)], 0),
    "one that it does not": (lambda x, y: x + y.T, 1),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SPLIT)
def test_it_fuses_what_it_can(name, device, launches):
    def program(wrap):
        return wrap(function)(*torch.randn(2, 48, 48, device=device).round() / 4)

    function, kernels = SPLIT[name]
    assert agrees_with_eager(program, launches, check_stride=True) == kernels


def test_strict_and_parameters_take_what_is_no_faster(device, launches):
    x = torch.randn(48, 64, device=device)
    for fused in (tt.fuse(torch.relu, strict=True), tt.fuse(torch.relu, tt.TransposeParams(tile_order="input"))):
        assert torch.equal(fused(x), x.relu())
    assert len(launches) == 2


def adam(p, g, mean, square):
    mean.lerp_(g, 0.25)
    square.mul_(0.5).addcmul_(g, g, value=0.5)
    p -= mean * 0.125 * square.T


def two_rows(a, b, c, d):
    a[:16] = b[:, :16].T
    a[16:32] = c[:, :16].T
    return a * d


def swapped(a, b, c, d):
    kept = a[:8] * 1
    a.copy_(b.T)
    b[:8] = kept + 1


WRITES = {
    "a sum": (lambda a, b, c, d: a.add_(b.T), 1),
    "a copy": (lambda a, b, c, d: a.copy_(b.T), 1),
    "a slice": (lambda a, b, c, d: a[3:, 1::2].copy_(b[:24, :45].T * 2), 1),
    "its own transpose": (lambda a, b, c, d: a.copy_(a.T * 2), 1),
    "its own neighbours": (lambda a, b, c, d: a[1:].copy_(a[:-1] + 1), 1),
    "and a result": (lambda a, b, c, d: (T(a + 1), a.mul_(b), T(a)), 2),
    "an optimizer's step": (adam, 2),
    "two rows": (two_rows, 3),
    "each from the other": (swapped, 3),
    "out of ours": (lambda a, b, c, d: tt.transpose(b + 1, out=a), 1),
    "a pair of ours": (lambda a, b, c, d: tt.cast_transpose(c * d, torch.float32, 2.0, out=(a, b)), 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_kernel_writes_into_an_input(name, device, launches):
    def program(wrap):
        inputs = [torch.randint(-4, 5, (48, 48), device=device).float() for _ in range(4)]
        result = wrap(function, strict=True)(*inputs)
        results = [x for x in (result if isinstance(result, tuple) else [result]) if x is not None]
        facts.append(facts_of(results, inputs))
        return results, inputs, [x._version > 0 for x in inputs]

    (function, kernels), facts = WRITES[name], []
    assert agrees_with_eager(program, launches) == kernels and facts[0] == facts[1]


def test_a_write_keeps_its_place_where_inputs_share_memory(device, launches):
    def function(a, alias, b):
        before = T(alias * 2)
        a += b.T
        return before + T(alias)

    def program(wrap):
        a, b = torch.randn(2, 48, 48, device=device)
        return wrap(function)(a, a.T, b), a

    assert agrees_with_eager(program, launches) >= 2


@pytest.mark.parametrize(
    "function", [lambda x, y: x.add_(x.T), lambda x, y: y.add_(x.T), lambda x, y: x[0].expand(8, 8).add_(x)]
)
def test_a_write_that_eager_refuses_raises(function, device, launches):
    with torch.inference_mode():
        frozen = torch.ones(8, 8, device=device)
    with pytest.raises(RuntimeError, match=r"single memory location|inference tensor"):
        tt.fuse(function)(torch.ones(8, 8, device=device), frozen)
    assert not launches


def swallowing(x):
    try:  # noqa: SIM105
        x = x - x.mean()
    except Exception:  # noqa: BLE001
        pass
    return T(x)


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: T(x - x.mean()), "`mean`"),
        (swallowing, "Python runs a step.*`try`|Dynamo does not follow"),
        (lambda x: T(F.dropout(x, 0.0) + F.dropout(x, 1e-30)), "`dropout`"),
        (lambda x: T(x + 0 * torch.rand(64, device=x.device)), "`rand`.*random numbers"),
        (lambda x: T(x[:, [2, 1, 0]]), "`getitem`.*indexes by a mask, or along a later axis.*`flip`"),
        (lambda x: T(x) * x[0, 0].item(), "Python runs a step.*item"),
        (lambda x: T(Identity.apply(x)), "Python runs a step.*custom autograd.Function"),
        (
            lambda x: T(x + torch.as_tensor(np.ones(64, np.float32), device=x.device)),
            "ndarray|numpy",
        ),
    ],
)
def test_strict_and_explain_name_the_users_call_and_its_line(function, cause, device):
    x, (lines, first) = torch.randn(48, 64, device=device, requires_grad=True), inspect.getsourcelines(function)
    torch.testing.assert_close(tt.fuse(function)(x * 1), function(x * 1))
    with pytest.raises(tt.Unsupported, match=cause) as caught:
        tt.fuse(function, strict=True)(x * 1)
    assert any(f"{__file__}:{first + line}:" in str(caught.value) for line in range(len(lines)))
    assert str(caught.value) in tt.explain(function, [x]).left_to_pytorch


def test_strict_gives_a_gpus_verdict_on_a_cpu(fresh_frontends, launches):
    x = torch.randn(48, 64)
    with pytest.raises(tt.Unsupported, match="`sum`"):
        tt.fuse(lambda x: x.sum(0), strict=True)(x)
    assert torch.equal(tt.fuse(lambda x: T(x).sum(0))(x), T(x).sum(0)) and not launches


def test_explain_lists_every_kernel_and_what_is_left(device, launches):
    def function(x, y):
        return (T(x + 1) @ y)[:, :8].flip(0).softmax(0).relu()

    inputs = torch.randn(2, 48, 48, device=device)
    found = tt.explain(function, list(inputs))
    assert not launches
    tt.fuse(function)(*inputs)
    assert [kernel.plan.kernel for kernel in found.kernels] == [plan.kernel for plan in launches] and len(launches) == 2
    assert [cause.split("`")[1] for cause in found.left_to_pytorch] == ["matmul", "softmax", "relu"]
    assert "as fast" in found.left_to_pytorch[-1] and found.plan == found.kernels[0].plan and found.reason is None
    assert str(found).count("left to PyTorch") == 3 and "kernel 2 of 2" in str(found)
    assert len(json.loads(found.to_json())["kernels"]) == 2


def test_explain_leaves_its_inputs_alone(device):
    def function(x, y, cell):
        return tt.cast_transpose(x.add_(y.T).cumsum_(0), FP8, amax=cell)

    inputs = *torch.ones(2, 48, 48, device=device), torch.zeros(1, device=device)
    assert len(tt.explain(function, inputs).kernels) == 2
    assert [x.max().item() for x in inputs] == [1, 1, 0] and not inputs[2]._version


def test_explain_takes_a_write_into_a_computed_tensor_and_names_pytorchs_own_error(device):
    x = torch.randn(48, 64, device=device, requires_grad=True)
    assert tt.explain(lambda y: T(y.add_(1) * 2), [x * 1]).kernels
    assert "size of tensor a (64) must match" in tt.explain(lambda y: T(y + y.T), [x]).reason


def test_strict_takes_what_is_no_work(device, launches):
    def function(x, y):
        return T(x.data.to(torch.result_type(x, y)) + y * torch.can_cast(y.dtype, x.dtype))

    inputs = torch.randn(48, 64, device=device), torch.ones(64, dtype=torch.float64, device=device)
    assert torch.equal(tt.fuse(function, strict=True)(*inputs), function(*inputs)) and len(launches) == 1


def test_the_steps_of_a_recurrence_are_not_repeated_for_each_part_of_their_stack(device, launches):
    def scan(gates, xs):
        return torch.stack(list(accumulate(zip(gates, xs, strict=True), lambda h, p: h * p[0] + p[1], initial=xs[0])))

    inputs = torch.randint(-1, 2, (2, 48, 8, 16), device=device).float()
    assert torch.equal(tt.fuse(scan)(*inputs), scan(*inputs)) and launches
    assert sum(len(plan.problem.program.steps) for plan in launches) < 48 * 20


def heat(steps):
    def function(x):
        for _ in range(steps):
            x = x - x.roll(1, 0) + x.roll(-1, 0) - x.roll(1, 1) + x.roll(-1, 1)
        return T(x)

    return function


LONG = {
    "a stencil": heat,
    "rolls": lambda steps: lambda x: reduce(lambda x, n: x - x.roll(n + 1, n % 2), range(6 * steps), x),
    "transposes": lambda steps: lambda x: reduce(lambda x, _: T(x + 1), range(60 * steps), x),
}


@pytest.mark.long
@pytest.mark.parametrize("name", LONG)
def test_a_long_function_is_several_kernels_and_its_planning_grows_linearly(name, device, launches, monkeypatch):
    added, own, counts = [], Expressions._add, []
    monkeypatch.setattr(Expressions, "_add", lambda *arguments: added.append(0) or own(*arguments))
    x = torch.randint(-1, 2, (16, 24), device=device)
    for steps in (5, 15):
        added.clear()
        assert len(tt.explain(LONG[name](steps), [x.to("meta")]).kernels) > 1
        counts.append(len(added))
    assert counts[1] < 4.5 * counts[0]
    assert torch.equal(tt.fuse(LONG[name](5), strict=True)(x), LONG[name](5)(x)) and len(launches) > 1


def test_more_operations_than_a_kernel_takes_are_several():
    def function(x):
        return T(sum(x * (1 + n % 7) + n for n in range(MAX_OPERATIONS // 3 + 9)))

    found = survey(function, [meta(64, 64)])
    assert len(found.kernels) > 1 and not found.left_to_pytorch


def test_a_stack_of_64_is_one_kernel(device, launches):
    parts = list(torch.randn(64, 8, 16, device=device))
    assert torch.equal(tt.fuse(lambda *xs: T(torch.stack(xs)), strict=True)(*parts), T(torch.stack(parts)))
    assert len(launches) == 1


def test_a_costly_table_is_not_computed_for_each_head():
    found = tt.explain(lambda x, angles: T(x * angles.cos()), [meta(32, 512, 128), meta(512, 128)])
    assert ["cos" in {step.op for step in kernel.plan.problem.program.steps} for kernel in found.kernels] == [1, 0]


def swin():
    timm = pytest.importorskip("timm")
    options = {"img_size": 32, "window_size": 4, "embed_dim": 16, "depths": (2,), "num_heads": (2,), "num_classes": 5}
    return timm.models.SwinTransformer(**options, drop_path_rate=0.2), (torch.randn(2, 3, 32, 32),), lambda y: y


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    return model, (torch.randint(50, (2, 16)), torch.ones(2, 16)), lambda output: output.logits


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 3), (torch.randn(8, 8, 16),), lambda y: y


@pytest.mark.long
@pytest.mark.parametrize(("make", "kernels"), [(swin, 10), (llama, 10), (encoder, 3)])
def test_a_whole_model_gives_eagers_outputs_and_gradients(make, kernels, device, launches):
    def program(wrap):
        model, inputs, result_of = make()
        result = result_of(wrap(model.to(device))(*(x.to(device) for x in inputs)))
        result.square().sum().backward()
        return result, [parameter.grad for parameter in model.parameters()]

    assert agrees_with_eager(program, launches, rtol=1e-4, atol=1e-4) >= kernels


class Affine(nn.Module):
    def forward(self, x):
        return scripted_helper(x) + 1


@tt.fuse
def scripted_helper(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).t().contiguous()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="the newest torch has dropped TorchScript")
def test_torchscript_takes_the_original():
    x = torch.randn(4, 6)
    assert torch.equal(torch.jit.script(Affine())(x), x.T * 2 + 1)


@pytest.mark.parametrize(
    "total",
    [
        lambda xs: reduce(torch.add, (x * 2 for x in xs)),
        lambda xs: reduce(torch.maximum, map(torch.neg, xs)),
        lambda xs: sum(x * y for x, y in zip((-x for x in xs), xs, strict=True)),
        lambda xs: next(x + 1 for x in xs),
    ],
)
def test_a_builtin_that_takes_a_generator_leaves_one_kernel(total, device, launches):
    inputs = [torch.randn(24, 40, device=device) for _ in range(3)]
    assert_identical(tt.fuse(lambda xs: T(total(xs)), strict=True)(inputs), T(total(inputs)))
    assert len(launches) == 1
