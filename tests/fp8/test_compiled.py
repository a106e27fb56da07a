"""The layers under `torch.compile`, where the work before each cast joins it."""

import pytest
import torch
from fp8_reference import RECIPES, assert_near
from functorch.compile import min_cut_rematerialization_partition
from quantizing import assert_same
from support import require_inductor, run_python
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import select_decomp_table
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tma_transpose as tt
from tma_transpose.perf.training_step import BFLOAT16, Case, Sizes, layer_of, step_of

SMALL = Sizes(1, 48, 512, 256, 128, 4, 2)
SKIPPED_ROUNDINGS = 0.03  # a compiler leaves some out, and a value then falls to the next in fp8


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, device, **options):
    """Inductor on a GPU. Elsewhere its decompositions, passes and partitioner, which need no C++ compiler."""

    def partition(graph, *args, **keywords):
        return min_cut_rematerialization_partition(joint_graph_passes(graph) or graph, *args, **keywords)

    def run(graph, _):
        (boxed := lambda inputs: graph(*inputs))._boxed_call = True
        return boxed

    def infer(graph, inputs):
        joint_graph_passes(graph)
        return run(graph, inputs)

    backend = aot_autograd(
        fw_compiler=run,
        inference_compiler=infer,
        partition_fn=partition,
        decompositions=select_decomp_table(),
        keep_inference_input_mutations=True,
    )
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else backend, **options)


def work_of(launches):
    """The arithmetic in each cast."""
    plans = (plan for plan, name in zip(launches, launches.names, strict=True) if "quantize" in name)
    return [{step.op for step in plan.problem.program.steps} - {"load", "cast"} for plan in plans]


class Mlp(nn.Module):
    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.gate_up, self.down, self.is_checkpointed = nn.Linear(128, 512), nn.Linear(256, 128), is_checkpointed

    def plain(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def forward(self, x):
        return checkpoint(self.plain, x, use_reentrant=False) if self.is_checkpointed else self.plain(x)


def check_step(model, fast, x, launches):
    wanted = x.requires_grad_(), *model.parameters()
    expected = (y := model(x)), *torch.autograd.grad(y, wanted, gradient := torch.randn_like(y))
    launches.clear()
    y = fast(x)
    forward = work_of(launches)
    launches.clear()
    for ours, theirs in zip((y, *torch.autograd.grad(y, wanted, gradient)), expected, strict=True):
        assert_near(ours, theirs, SKIPPED_ROUNDINGS * (1 + (x.dim() > 2)))
    return forward, work_of(launches)


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES)
def test_swiglu_joins_its_casts_in_both_passes_at_any_length(recipe, device, launches):
    model = tt.fp8.convert(Mlp().to(device, torch.bfloat16), recipe)
    fast = compiled(model, device, dynamic=True)
    for place, tokens in enumerate((200, 333, 1000)):
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            forward, backward = check_step(model, fast, torch.randn(tokens, 128, device=device).bfloat16(), launches)
        assert sum("mul" in work for work in forward) >= 1 and any({"mul", "where"} <= work for work in backward)


def test_with_a_checkpoint_under_autocast_and_with_one_token_or_none(device, launches):
    model = tt.fp8.convert(Mlp(is_checkpointed=True).to(device))
    fast = compiled(model, device)
    with torch.autocast(device, torch.bfloat16):
        for tokens in (1, 0):
            forward, _ = check_step(model, fast, torch.randn(tokens, 128, device=device), launches)
            assert any(forward) == bool(tokens)


def test_a_llama_block_saves_no_cast_of_a_weight(device, launches):
    model, saved = layer_of(Case("Llama block", "eager", "row"), SMALL, device), []
    x, fast = torch.randn(1, 48, 512, device=device).bfloat16(), compiled(model, device)
    forward, backward = check_step(model, fast, x, launches)
    assert sum(map(bool, forward)) >= 3 and sum(map(bool, backward)) >= 2
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        fast(x)
    assert saved and all(48 in one.shape or one.numel() <= 512 for one in saved if one.itemsize == 1)


def test_the_gather_of_experts_joins_the_cast(device, launches):
    model = layer_of(Case("experts", "eager", "row"), SMALL, device)
    x = torch.randn(1, 48, 512, device=device).bfloat16()
    check_step(model, compiled(model, device), x, launches)
    assert any(o.window and o.window.table and o.window.table.lookup for p in launches for o in p.problem.inputs)


@pytest.mark.parametrize("is_an_input", [False, True])
def test_a_later_write_into_the_input_does_not_reach_the_weights_gradient(is_an_input, device):
    def function(x):
        hidden = x if is_an_input else x.softmax(-1)
        y = layer(hidden)
        hidden += 5
        return y * hidden

    layer, x = tt.fp8.Linear(32, 32, device=device), torch.randn(20, 32, device=device)
    ways = compiled(function, device), function
    assert_near(*(torch.autograd.grad(way(x.clone()).sum(), layer.weight)[0] for way in ways))


def test_bytes_that_are_viewed_as_fp8_join_after_that(device, launches):
    def function(data):
        return tt.quantize(data.view(torch.float8_e4m3fn).float() * 2, (1, 128))

    data = torch.randint(120, (40, 136), dtype=torch.uint8, device=device)
    assert_same(compiled(function, device)(data), function(data))
    assert "mul" in work_of(launches)[0]


def test_a_plain_quantize_takes_in_only_what_saves_a_pass(device, launches):
    def function(x, y, state):
        total = x + y
        results = [tt.quantize(one, (1, 128)) for one in ((x * 2).T.relu(), total, state * 2, (x.cumsum(0) + 1).half())]
        state.add_(1)
        return total, results

    x, y, state = torch.randint(-9, 9, (3, 136, 264), device=device).float()
    expected = function(x, y, state.clone())[1]
    launches.clear()
    for found, wanted in zip(compiled(function, device)(x.clone(), y.clone(), state.clone())[1], expected, strict=True):
        assert_same(found, wanted)
    assert sorted(map(sorted, work_of(launches))) == [[], [], [], ["mul", "relu", "scalar"]]


@pytest.mark.long
def test_a_graph_from_inductors_cache_runs_in_a_new_process(tmp_path):
    require_inductor("cpu")
    code = """
import sys; sys.path.insert(0, "tests")
import torch, tma_transpose as tt
from emulator import EmulatedLauncher
from tma_transpose.planning.gpu import H100
from tma_transpose.pytorch import joined_casts
from tma_transpose.runtime import launch
launch.gpu_of, launch.Launcher = lambda device: H100, EmulatedLauncher
function, x = lambda x: tt.quantize(x.relu(), (1, 128)).data_t, torch.randn(64, 256)
is_same = torch.equal(torch.compile(function)(x).float(), function(x).float())
print(is_same, len(joined_casts._kernels), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""
    assert [run_python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["True 1 0", "True 1 1"]


@pytest.mark.parametrize("layer", ["Llama block", "experts"])
def test_the_benchmarks_steps_give_the_gradients_of_bfloat16(layer):
    exact, ours = (step_of(Case(layer, "eager", candidate), SMALL, "cpu")() for candidate in (BFLOAT16, "row"))
    for found, expected in zip(ours, exact, strict=True):
        assert_near(found, expected, 0.15)
        assert not torch.equal(found, expected)
