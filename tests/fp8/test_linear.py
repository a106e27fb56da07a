"""`tt.fp8.linear`, `Linear` and `convert`."""

import copy
import logging

import pytest
import torch
from fp8_reference import RECIPES, assert_near, products, uneven
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tma_transpose as tt
from tma_transpose.fp8 import gemms

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def casts_in(launches):
    """The shape and the layouts of each."""
    last = (plan.problem for plan, name in zip(launches, launches.names, strict=True) if "quantize" in name)
    return [(problem.sizes[-2:], problem.recipe.layouts) for problem in last]


def check_passes(tokens, width, outputs, recipe, device, dtype=torch.bfloat16):
    x, weight, gradient = (
        uneven(*shape, device=device, dtype=dtype) for shape in ((*tokens, width), (outputs, width), (*tokens, outputs))
    )
    bias = uneven(outputs, device=device, dtype=dtype)
    y = tt.fp8.linear(x, weight, bias, recipe=recipe)
    of_x, of_weight, of_bias = torch.autograd.grad(y, (x, weight, bias), gradient)
    rows = gradient.view(-1, outputs)
    expected = products(x.view(-1, width), weight, rows, recipe)
    assert_near(y, (expected[0] + bias.cpu()).view(*tokens, outputs))
    assert_near(of_x, expected[1].view(x.shape))
    assert_near(of_weight, expected[2])
    assert_near(of_bias, rows.double().sum(0))
    assert y.dtype == dtype and y.is_contiguous() and of_weight.is_contiguous()


@each_recipe
@pytest.mark.parametrize("tokens", [(256,), (3, 67), (1,), ()], ids=str)
def test_three_products_from_four_casts(recipe, tokens, device, launches):
    for _ in range(2):  # a process's first call also tries the GEMM
        launches.clear()
        check_passes(tokens, 640, 128, recipe, device)
    assert [layouts for _, layouts in casts_in(launches)] == ["both", "plain", "both", "transposed"]


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_and_sizes_that_the_gemms_do_not_take(recipe, dtype, device, launches):
    check_passes((40,), 100, 130, recipe, device, dtype)
    assert launches


@each_recipe
def test_a_cpu_computes_the_same_with_pytorch(recipe, launches):
    check_passes((2, 70), 256, 144, recipe, "cpu")
    assert not launches


@each_recipe
def test_no_tokens(recipe, device):
    layer, x = tt.fp8.Linear(128, 256, device=device, recipe=recipe), torch.ones(3, 0, 128, device=device)
    (y := layer(x.requires_grad_())).sum().backward()
    assert (y.shape, x.grad.shape) == ((3, 0, 256), x.shape) and not (layer.weight.grad.any() or layer.bias.grad.any())


@each_recipe
def test_autocast_gives_its_dtype_and_float32_gradients(recipe, device):
    x, weight = (uneven(rows, 128, device=device, dtype=torch.float32) for rows in (50, 256))
    with torch.autocast(device, torch.bfloat16):
        y = tt.fp8.linear(x, weight, recipe=recipe)
        found = torch.autograd.grad(y, (x, weight), gradient := torch.randn_like(y))
    assert [one.dtype for one in (y, *found)] == [torch.bfloat16, torch.float32, torch.float32]
    for ours, expected in zip((y, *found), products(x, weight, gradient, recipe), strict=True):
        assert_near(ours, expected)


def test_only_what_a_gradient_needs_is_cast_or_saved(device, launches):
    layer, x = tt.fp8.Linear(128, 256, False, device, torch.bfloat16), uneven(64, 128, device=device)

    def run(x):
        saved = []
        launches.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            y = layer(x)
        if y.requires_grad:
            y.backward(torch.ones_like(y))
        return [layouts for _, layouts in casts_in(launches)], [tuple(one.shape) for one in saved], saved

    run(x)  # the first asks PyTorch for its GEMM
    casts, shapes, saved = run(x)
    assert shapes == [(256, 128), (128, 64), (128, 1)] and saved[0].data_ptr() == layer.weight.data_ptr()
    assert run(x.detach())[:2] == (["both", "plain", "transposed"], shapes[1:])
    with torch.no_grad():
        assert run(x)[:2] == (["plain", "plain"], [])
    layer.requires_grad_(False)
    assert run(x)[:2] == (["plain", "plain", "plain", "transposed"], shapes[:1]) and len(casts) == 4


@each_recipe
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_and_a_write_into_the_output_change_nothing(recipe, is_reentrant, device):
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(inplace=True), nn.Linear(128, 128)).to(device)
    x, model = torch.randn(37, 128, device=device, requires_grad=True), tt.fp8.convert(model, recipe)
    expected = torch.autograd.grad(model(x).square().sum(), (x, *model.parameters()))
    checkpoint(model, x, use_reentrant=is_reentrant).square().sum().backward()
    assert all(torch.equal(one.grad, wanted) for one, wanted in zip((x, *model.parameters()), expected, strict=True))


@pytest.mark.gpu
@each_recipe
def test_a_captured_step_follows_the_weights_even_where_casts_are_reused(recipe):
    layer = tt.fp8.Linear(256, 128, device="cuda", dtype=torch.bfloat16, recipe=recipe)

    def step():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight), y)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x = uneven(100, 256, device="cuda")
        step()
        with tt.fp8.reusing_weights(layer), torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            found = step()
        nn.init.normal_(layer.weight)
        graph.replay()
        assert all(map(torch.equal, found, step()))


def test_casts_are_reused_only_on_request_and_never_past_a_step(device, launches):
    layer, x = tt.fp8.Linear(128, 256, device=device), torch.randn(64, 128, device=device, requires_grad=True)
    optimizer = torch.optim.Adam(layer.parameters(), 0.1, fused=True)  # which does not raise the weight's version

    def weight_casts():
        launches.clear()
        (y := layer(x)).sum().backward()
        count = sum(shape == (256, 128) for shape, _ in casts_in(launches))
        assert torch.equal(y, copy.deepcopy(layer)(x))
        return count

    assert [weight_casts(), weight_casts()] == [2, 2]
    for change in (optimizer.step, lambda: nn.init.normal_(layer.weight)):
        with tt.fp8.reusing_weights(layer):
            assert [weight_casts(), weight_casts()] == [0, 0]
            change()
            assert weight_casts() == 2
    with tt.fp8.reusing_weights(layer):
        pass
    assert weight_casts() == 2


def test_convert_keeps_parameters_hooks_and_checkpoints(caplog):
    class Own(nn.Linear):
        pass

    sizes = {"a": (1024, 2048), "tied": (1024, 2048), "odd": (1024, 1000), "router": (1024, 64), "head": (1024, 1024)}
    model = nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()})
    model.update({"own": Own(1024, 1024), "wide": nn.Linear(1024, 1024).double(), "again": model.a})
    model.tied.weight, stock, seen = model.a.weight, copy.deepcopy(model), []
    model.a.register_forward_hook(lambda *_: seen.append(1))
    parameters = list(model.named_parameters())
    with caplog.at_level(logging.INFO, "tma_transpose"):
        assert tt.fp8.convert(model, "tensor", filter=lambda module, name: name != "head") is model
    assert [name for name, layer in model.items() if isinstance(layer, tt.fp8.Linear)] == ["a", "tied", "again"]
    causes = {"odd": "multiples of 16", "router": "too narrow", "head": "filter", "own": "Own", "wide": "float64"}
    assert all(any(f" {name} " in one and cause in one for one in caplog.messages) for name, cause in causes.items())
    assert all(a == b and x is y for (a, x), (b, y) in zip(parameters, model.named_parameters(), strict=True))
    model.load_state_dict(stock.state_dict())
    stock.load_state_dict(model.state_dict())
    x = torch.randn(8, 1024)
    assert torch.equal(model.a(x), tt.fp8.linear(x, stock.a.weight, stock.a.bias, recipe="tensor")) and seen == [1]


def test_convert_takes_a_lone_small_or_meta_layer_and_warns_where_it_takes_none(caplog):
    layer = tt.fp8.convert(tt.fp8.convert(nn.Linear(128, 128, device="meta")), "block")
    assert (
        layer.recipe == "block" and layer(torch.ones(5, 128, device="meta")).shape == (5, 128) and not caplog.messages
    )
    tt.fp8.convert(nn.Linear(10, 10))
    assert "turned 0 of 1" in caplog.text


@pytest.mark.gpu
def test_a_missing_gemm_is_named_before_any_layer_changes(monkeypatch, request):
    request.addfinalizer(gemms._why_not.cache_clear)
    gemms._why_not.cache_clear()
    monkeypatch.setitem(gemms.SCALINGS, "128x128", "BlockWise1x16")  # which PyTorch refuses
    with pytest.raises(tt.SetupError, match=r"no fp8 GEMM for recipe='block' on the NVIDIA.*Use 'tensor' or 'row'"):
        tt.fp8.convert(layer := nn.Linear(128, 128, device="cuda"), "block")
    assert type(layer) is nn.Linear


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": "rowwise"}, "choose 'tensor', 'row' or 'block'"),
        ({"x": torch.ones(4, 32)}, r"must be \(\.\.\., K\) and \(N, K\)"),
        ({"x": torch.ones(4, 16).double()}, "x is torch.float64"),
        ({"x": torch.ones(4, 16).half()}, "Outside autocast"),
        ({"bias": torch.ones(16)}, r"must be \(32,\)"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        tt.fp8.linear(**{"x": torch.ones(4, 16), "weight": torch.ones(32, 16)} | change)


def test_a_flop_counter_and_a_symbolic_trace_see_it():
    layer, x = tt.fp8.Linear(32, 48), torch.randn(64, 32, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    assert counter.get_total_flops() == 6 * 64 * 32 * 48
    assert torch.equal(torch.fx.symbolic_trace(nn.Sequential(layer))(x), layer(x))


def test_a_second_derivative_is_refused_and_never_zero():
    x = torch.ones(4, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(tt.fp8.Linear(16, 16)(x).sum(), x, create_graph=True)


def test_convert_says_that_it_leaves_stacked_experts(caplog):
    model = nn.ModuleDict({"experts": nn.ParameterList([torch.ones(4, 16, 16)]), "out": nn.Linear(16, 16)})
    assert (
        isinstance(tt.fp8.convert(model)["out"], tt.fp8.Linear) and "stacked experts such as experts.0" in caplog.text
    )


def test_convert_takes_a_model_with_lazy_modules():
    model = tt.fp8.convert(nn.ModuleDict({"out": nn.Linear(16, 16), "expert_norm": nn.LazyBatchNorm1d()}))
    assert isinstance(model["out"], tt.fp8.Linear)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has dropped it")
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_torchscript_trace_is_refused_by_name():
    with pytest.raises(RuntimeError, match="cannot follow an fp8 layer"):
        torch.jit.trace(tt.fp8.Linear(16, 16), torch.ones(4, 16))
