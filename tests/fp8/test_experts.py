"""`tt.fp8.grouped_linear`, and the routing for it."""

from itertools import pairwise

import pytest
import torch
from fp8_reference import assert_near, products, uneven

import tma_transpose as tt
from tma_transpose.pytorch import quantize


@pytest.mark.parametrize("recipe", ["row", "tensor"])
@pytest.mark.parametrize(
    ("rows", "ends", "width"),
    [
        (320, [208, 208, 256, 320], 256),
        (301, [0, 1, 140, 290], 72),
        (1, [0, 1, 1], 128),
        (40, [0, 0], 128),
        (0, [0], 16),
    ],
    ids=str,
)
def test_any_groups_and_rows_past_the_last(recipe, rows, ends, width, device, launches):
    x, weight = uneven(rows, width, device=device), uneven(len(ends), 144, width, device=device)
    gradient = uneven(rows, 144, device=device)
    with torch.no_grad():
        x[ends[0] : ends[-1]] *= 2**20  # which must not cost the first expert its precision
        x[ends[-1] :] = gradient[ends[-1] :] = torch.nan
    y = tt.fp8.grouped_linear(x, weight, torch.tensor(ends, device=device), recipe=recipe)
    of_x, of_weight = torch.autograd.grad(y, (x, weight), gradient)
    for expert, group in enumerate(slice(*pair) for pair in pairwise([0, *ends])):
        expected = products(x[group], weight[expert], gradient[group], recipe, is_grouped=True)
        for found, wanted in zip((y[group], of_x[group], of_weight[expert]), expected, strict=True):
            assert_near(found, wanted)
    assert not (y[ends[-1] :].any() or of_x[ends[-1] :].any()) and bool(launches) >= bool(rows)


def test_pytorch_too_takes_rows_past_the_last_for_zeros_and_a_line_kernel_does(emulated, launches, monkeypatch):
    x, weight, offsets = torch.randn(20, 32), torch.randn(2, 16, 32), torch.tensor([5, 16])
    x[16:] = torch.nan
    found = tt.fp8.grouped_linear(x, weight, offsets)
    assert launches.names == ["tma_transpose_quantize_lines"] * 2 and not found[16:].any()
    monkeypatch.setattr(quantize, "_planned", lambda *_: None)
    assert torch.equal(tt.fp8.grouped_linear(x, weight, offsets), found) and len(launches) == 2


@pytest.mark.parametrize(("tokens", "multiple"), [(37, 16), (37, 1), (1, 128), (0, 16)])
def test_routing_gives_each_choice_a_row_among_its_experts(tokens, multiple):
    choices = torch.rand(tokens, 5).topk(2).indices * 2 % 7
    routing = tt.fp8.route(choices, 8, multiple)
    assert routing.offsets.dtype == torch.int32 and not (routing.offsets % multiple).any()
    assert torch.equal(torch.searchsorted(routing.offsets, routing.rows, right=True), choices)
    assert torch.equal(routing.tokens[routing.rows], torch.arange(tokens)[:, None].expand(-1, 2))
    assert (routing.tokens >= 0).sum() == 2 * tokens and routing.offsets[-1] <= len(routing.tokens)

    x, weights, factors = (
        torch.randn(*s, dtype=torch.float64, requires_grad=True) for s in ((tokens, 3), (tokens, 2), (8,))
    )
    experts = torch.searchsorted(routing.offsets, torch.arange(len(routing.tokens)), right=True).clamp(max=7)
    found = routing.combine((routing.gather(x) + 1) * factors[experts, None], weights)
    expected = (x + 1) * (factors[choices] * weights).sum(1, keepdim=True)
    results = [(y, *torch.autograd.grad(y.square().sum(), (x, weights, factors))) for y in (found, expected)]
    torch.testing.assert_close(*results)
    assert not routing.gather(x)[routing.tokens < 0].any()


@pytest.mark.gpu
def test_a_routed_step_never_waits_for_the_gpu(request):
    x, weight = uneven(300, 128, device="cuda"), uneven(6, 256, 128, device="cuda")

    def step():
        weights, choices = x[:, :6].topk(2)
        routing = tt.fp8.route(choices, 6)
        y = routing.combine(tt.fp8.grouped_linear(routing.gather(x), weight, routing.offsets), weights)
        return torch.autograd.grad(y.sum(), (x, weight))

    expected = step()
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    found = step()
    torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": "block"}, "no grouped GEMM.*Use 'row'"),
        ({"offsets": torch.tensor([1, 2, 4])}, "offsets 2 integers"),
        ({"offsets": torch.tensor([1.0, 4.0])}, "offsets 2 integers"),
        ({"weight": torch.ones(32, 16)}, r"\(G, N, K\)"),
        *(({"offsets": torch.tensor(ends)}, "offsets must not decrease") for ends in ([3, 2], [-1, 4], [2, 5])),
    ],
)
def test_bad_input_names_its_cause(change, message):
    given = {"x": torch.ones(4, 16), "weight": torch.ones(2, 32, 16), "offsets": torch.tensor([1, 4])}
    with pytest.raises((ValueError, RuntimeError), match=message):
        tt.fp8.grouped_linear(**given | change)


@pytest.mark.parametrize("choice", [-1, 3])
def test_a_choice_that_is_no_expert_is_named(choice):
    with pytest.raises(RuntimeError, match="at least 0, and below `experts`"):
        tt.fp8.route(torch.tensor([[0], [choice]]), 3)
