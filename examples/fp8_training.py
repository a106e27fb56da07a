"""Trains a small Llama, and one with experts, on the bytes of Python's own manual: in bfloat16, and in each recipe.

It prints each loss on held-out text, and plots the curves. On a CPU the models are tiny, and torchao is left out.
"""

import importlib.util
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import tma_transpose as tt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, LAYERS, BATCH, LENGTH, STEPS = (512, 4, 16, 256, 400) if DEVICE == "cuda" else (128, 1, 4, 32, 40)
EXPERTS, CHOSEN = 8, 2
PEERS = ["torchao tensorwise", "torchao rowwise"] if DEVICE == "cuda" and importlib.util.find_spec("torchao") else []
RUNS = [
    *(("Llama", recipe) for recipe in ("bfloat16", "tensor", "row", "block", *PEERS)),
    *(("experts", recipe) for recipe in ("bfloat16", "tensor", "row")),
]


class Experts(nn.Module):
    def __init__(self, recipe: str) -> None:
        super().__init__()
        self.recipe, self.router = recipe, nn.Linear(WIDTH, EXPERTS, bias=False)
        self.gate_up = nn.Parameter(0.02 * torch.randn(EXPERTS, 2 * WIDTH, WIDTH))
        self.down = nn.Parameter(0.02 * torch.randn(EXPERTS, WIDTH, WIDTH))

    def product(self, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        if self.recipe == "bfloat16":
            return F.grouped_mm(x.bfloat16(), weight.bfloat16().mT, offs=offsets)
        return tt.fp8.grouped_linear(x, weight, offsets, recipe=self.recipe)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).topk(CHOSEN)
        routing = tt.fp8.route(choices, EXPERTS)
        gate, up = self.product(routing.gather(tokens), self.gate_up, routing.offsets).chunk(2, -1)
        return routing.combine(self.product(F.silu(gate) * up, self.down, routing.offsets), weights).view_as(x)


def model_of(kind: str, recipe: str) -> nn.Module:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_attention_heads": WIDTH // 64}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=LAYERS, use_cache=False, **sizes))
    for layer in model.model.layers if kind == "experts" else ():
        layer.mlp = Experts(recipe)
    model.to(DEVICE)
    if recipe in PEERS:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model.model, config=Float8LinearConfig.from_recipe_name(recipe.split()[1]))
    elif recipe != "bfloat16":
        tt.fp8.convert(model, recipe, filter=lambda module, name: name != "lm_head")
    return model


def train(kind: str, recipe: str) -> tuple[list[float], float]:
    """Each step's loss, and that on the held-out text. All runs have the same first weights and the same batches."""
    torch.manual_seed(0)
    lines = dict.fromkeys("\n".join(topics.values()).splitlines())  # some topics repeat others
    text = torch.tensor(list("\n".join(lines).encode()), device=DEVICE)
    held_out, text = text[: 4 * BATCH * LENGTH].view(-1, LENGTH), text[4 * BATCH * LENGTH :].unfold(0, LENGTH, 1)
    model, losses = model_of(kind, recipe), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, STEPS, pct_start=0.1, cycle_momentum=False)
    for starts in torch.randint(len(text), (STEPS, BATCH)).to(DEVICE):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(text[starts], labels=text[starts]).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        return torch.stack(losses).tolist(), model(held_out, labels=held_out).loss.item()


def report(results: list[tuple[list[float], float]]) -> None:
    figure, plots = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for (kind, recipe), (losses, held_out) in zip(RUNS, results, strict=True):
        print(f"{kind}, {recipe}: loss {sum(losses[-20:]) / 20:.3f} at the end, and {held_out:.3f} on held-out text")
        plot = plots[int(kind == "experts")]
        plot.plot(range(10, STEPS + 1), torch.tensor(losses).unfold(0, 10, 1).mean(1), label=recipe, linewidth=1)
        plot.set(title=kind, xlabel="step", ylabel="loss, mean of 10 steps")
        plot.legend()
    figure.savefig("fp8_training.png", dpi=90)


if __name__ == "__main__":
    report([train(*run) for run in RUNS])
