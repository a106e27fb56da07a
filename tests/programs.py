"""Random programs around a fused function, as source text, and the check of one against eager.

The function keeps state, builds caches, writes in place, sets hooks and enters contexts. The program calls it a few
times, changes tensors, and takes gradients in several ways. All that it can observe must be eager's.
"""

import contextlib
import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from functions import facts_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tma_transpose as tt

LONGEST, CALLS = 16, 4

# Every tensor is (n, n). {r} is the new name, {a} and {b} are earlier ones, and {i} is the statement's place.
OURS = [
    *("{r} = {a} * {b}", "{r} = {a} + {b}", "{r} = {a} - {b}.T", "{r} = {a}.relu()", "{r} = {a}.T.contiguous()") * 2,
    *("{r} = {a}.T", "{r} = {a}.roll(3, 0)", "{r} = {a}.flip(1)", "{r} = {a}.detach()", "{r} = {a}.clamp(-1, 2)"),
    *("{r} = torch.where({a} > 0, {b}, -{a})", "{r} = torch.cat([{a}[2:], {b}[:2]])", "{r} = {a} * k", "{r} = k - {a}"),
    *("{r} = {a} * weight[:n, :n]", "{r} = {a} + bias[:n]", "{r} = ({a} - shift[:n]).abs()", "{r} = {a} * n / 16"),
    "low, high = {a}.chunk(2)\n{r} = torch.cat([-high, low]) * {b}",
    "{r} = {a} * torch.arange(n, device={a}.device) / 8",
    "{r} = {a}[0].expand(n, n)",
]
INEXACT = ["{r} = {a}.sigmoid()", "{r} = {a}.sin()", "{r} = F.silu({a}) * {b}", "{r} = ({a} + shift[:n]).tanh()"]
PYTORCHS = [
    *("{r} = {a} @ {b} / 16", "{r} = {a} - {a}.mean(0)", "{r} = {a}.softmax(1)", "{r} = F.dropout({a}, 0.5)"),
    *("{r} = layer(F.pad({a}, (0, LONGEST - n)))[:, :n]", "{r} = norm(F.pad({a}, (0, LONGEST - n)).to(bias))[:, :n]"),
    *("{r} = {a} * ({b}.detach().sum().item() > 0)", "{r} = {a} if {b}[0, 1] > 0 else -{a}"),
]
STATE = [
    "state.count += 1\n{r} = {a} + state.count",
    "state.kept.append({a})\n{r} = {a} * 2",
    "state.last = {a}\n{r} = {a} + 1",
    "{r} = {a} + state.average\nstate.average = state.average * 0.5 + {a}.detach()[0, 0]",
    "if ({i}, n) not in state.tables:\n    state.tables[{i}, n] = {b}.detach() * 2\n{r} = {a} * state.tables[{i}, n]",
    "shift[:n].mul_(0.5).add_({a}.detach()[0])\n{r} = {a} - shift[:n]",
]
WRITES = [
    *("{r} = {a} * 1\n{r} += {b}", "{r} = {a} + {b}\n{r}.relu_()", "{r} = {a}.clone()\n{r}[1:3] = {b}[:2]"),
    *("{r} = {a} + 1\n{r}[:, ::2].mul_({b}[:, 1::2])", "{r} = {a} * 2\n{r}.data.clamp_(max=1)"),
    *("out += {a}.detach().T * 1\n{r} = out + {b}", "out[2:].copy_({a}.detach()[:-2] * 2)\n{r} = out * 1"),
    "{r} = {a} + 0\n{r}.t_()",
    *("{r} = {a} @ {b} / 16\n{r} += {a}.T\n{r}.relu_()", "{r} = ({a} @ {b} / 16).T\n{r}[1:].mul_({b}[:-1])"),
    *("out.mul_(0.5).add_({a}.T * 1)\n{r} = out * {b}", "{r} = out * 2\nout[:3] = {a}[2:5] + 1\n{r} = {r} - out"),
]
AUTOGRAD = [
    "{r} = {a} * 1\nif {r}.requires_grad:\n    {r}.register_hook(partial(seen, 'hook {i}'))",
    "{r} = {a} + {b}\nif {r}.requires_grad:\n    {r}.retain_grad()\n    state.retained.append({r})",
    *("{r} = Reversed.apply({a})", "{r} = Reversed.apply({a} * {b}) + {a}"),
    "{r} = checkpoint(lambda t: F.dropout(t * t, 0.5).T.contiguous(), {a} * 1, use_reentrant=False)",
    "{r} = checkpoint(helper, {a} * 1, {b} * 1, use_reentrant=False)",
    "{r} = helper({a}, {b})",
]
CONTEXTS = ["torch.no_grad()", "torch.enable_grad()", "torch.autocast(device, torch.bfloat16)", "noting_saves()"]
PRELUDE = """
class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x * x)[1])
    backward = staticmethod(lambda ctx, g: -g * ctx.saved_tensors[0] * state.gain)

helper = wrap(lambda a, b: ((a + bias[: len(a)]).relu() * b).T.contiguous())
"""


@dataclass
class Program:
    source: str
    dtype: torch.dtype
    seed: int


def random_program(seed):
    generator = random.Random(seed)
    pick, names, body = generator.choice, ["x", "y"], []
    dtype = pick([torch.float64, torch.float64, torch.float32])
    # A last bit of a float32 function could turn into a last bit of a bfloat16.
    kinds = [OURS] * 5 + [INEXACT if dtype == torch.float64 else OURS, PYTORCHS, STATE, WRITES, AUTOGRAD]
    for place in range(pick(range(3, 9))):
        lines = pick(pick(kinds)).format(r=f"t{place}", a=pick(names[-1:] * 2 + names), b=pick(names), i=place)
        is_inside = generator.random() < 0.12
        body += [f"with {pick(CONTEXTS)}:"] * is_inside + ["    " * is_inside + line for line in lines.split("\n")]
        names.append(f"t{place}")
    results = [pick(["{}", "{}.T.contiguous()"]).format(names[-1]), *generator.sample(names, pick([0, 0, 1, 2]))]
    lines = ["n = len(x)", *body, f"return [{', '.join(results)}]"]
    return Program(PRELUDE + "def function(x, y, out, k):\n" + "".join(f"    {line}\n" for line in lines), dtype, seed)


class Run:
    """One run of a program. `observed` has what it saw, by name."""

    def __init__(self, program, wrap, device):
        torch.manual_seed(program.seed)
        self.observed, self.generator, self.device, self.dtype = {}, random.Random(program.seed), device, program.dtype
        self.state = SimpleNamespace(count=0, gain=1.0, average=0.0, last=None, kept=[], retained=[], tables={})
        self.layer, self.norm = (
            m.to(device, self.dtype) for m in (nn.Linear(LONGEST, LONGEST), nn.BatchNorm1d(LONGEST))
        )
        self.weight, self.bias = (self.new(*shape).requires_grad_() for shape in ((LONGEST, LONGEST), (LONGEST,)))
        self.shift = self.new(LONGEST)  # eager never saves it
        names = {"torch": torch, "F": F, "checkpoint": checkpoint, "partial": partial, "LONGEST": LONGEST, "wrap": wrap}
        exec(program.source, names := names | vars(self) | {"seen": self.seen, "noting_saves": self.noting_saves})
        self.function = wrap(names["function"])

    def new(self, *shape):
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def seen(self, name, value):
        self.observed.setdefault(name, []).append(value.detach().clone() if torch.is_tensor(value) else value)

    def noting_saves(self):
        """What comes back is rounded, and has other strides."""

        def pack(x):
            self.seen("saved", x)
            return x.detach().half().to(x.dtype) if x.dtype == torch.float64 else x.detach().clone()

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x.mT.contiguous().mT if x.dim() > 1 else x)

    def call(self):
        pick = self.generator.choice
        n = pick([8, 8, 12, 16])
        leaves = [self.new(n, n).requires_grad_(pick([True, True, False])) for _ in range(2)]
        inputs = [pick([x, x * 1, (x * 1).T]) for x in leaves] + [self.new(n, n)]
        autocast = partial(torch.autocast, self.device, torch.bfloat16)
        context = pick(
            [contextlib.nullcontext] * 4 + [torch.no_grad, torch.inference_mode, autocast, self.noting_saves]
        )
        function = pick([self.function] * 5 + [partial(checkpoint, self.function, use_reentrant=False)])
        if self.generator.random() < 0.2:
            self.layer.register_forward_hook(lambda module, args, output: output * 0.5)
        with context():
            results = function(*inputs, pick([0.5, 0.75, 1.25, 2.0]))
        self.seen("facts", str(facts_of(results, inputs)))
        self.look_at("result", *results, *inputs)
        self.change(inputs, results)
        self.differentiate([x for x in results if x.requires_grad], leaves)
        state = self.state
        self.look_at("state", *state.kept, *state.tables.values(), state.last, state.average, state.count, self.shift)
        self.look_at("statistics", self.norm.running_mean, torch.rand(1, device=self.device))
        self.look_at(
            "gradient", *(x.grad for x in (*leaves, *state.retained, self.weight, self.bias, self.layer.weight))
        )

    def look_at(self, name, *values):
        for value in values:
            self.seen(name, value)

    def change(self, inputs, results):
        """Between the two passes. Eager raises if it has saved what changes, and the run then ends."""
        self.state.gain += 1
        self.shift.data.add_(1)
        for place, x in enumerate((*inputs, *results)):
            if self.generator.random() < 0.1 and not (x.is_leaf and x.requires_grad) and not x.is_inference():
                x.add_(1)
            if self.generator.random() < 0.2 and x.requires_grad:
                _ = x.grad_fn  # or torch 2.11 crashes, in eager too, on a view whose base was written
                x.register_hook(partial(self.halved, f"gradient {place}"))

    def halved(self, name, gradient):
        self.seen(name, gradient)
        return gradient / 2

    def differentiate(self, results, leaves):
        losses = [(x * self.new(*x.shape)).sum() if self.generator.random() < 0.7 else x.sum() for x in results]
        way = self.generator.choice(["together", "together", "each", "each", "twice", "one input", "second order"])
        leaves = [x for x in (*leaves, self.bias) if x.requires_grad]
        if not losses:
            return
        if way == "each":
            for loss in losses:
                loss.backward()
        elif way == "one input":
            self.look_at("found", *torch.autograd.grad(losses[-1], leaves[:1], allow_unused=True))
        elif way == "second order":
            first = torch.autograd.grad(sum(losses).square() / 64, leaves, create_graph=True, allow_unused=True)
            self.look_at("found", *first)
            sum((x.square().sum() for x in first if x is not None), losses[0]).backward()
        else:
            for keeps in [True, False][way == "together" :]:
                sum(losses).backward(retain_graph=keeps)


def check_program(program, device):
    """Returns how many of its calls eager takes. A program may be at fault itself, and is compared up to there."""
    eager, calls = Run(program, lambda function: function, device), 0
    with contextlib.suppress(RuntimeError):
        for _ in range(CALLS):
            expected = {name: len(values) for name, values in eager.observed.items()}
            eager.call()
            calls += 1
        expected = {name: len(values) for name, values in eager.observed.items()}
    fused = Run(program, tt.fuse, device)
    for _ in range(calls):
        fused.call()
    counts = {name: len(values) for name, values in fused.observed.items()}
    assert counts == expected, (counts, expected)
    for name, values in fused.observed.items():
        for place, (found, wanted) in enumerate(zip(values, eager.observed[name], strict=False)):
            assert is_alike(found, wanted, name, program.dtype), (name, place, found, wanted)
    return calls


def is_alike(found, wanted, name, dtype):
    """Gradients are added up in another order, under autocast as halves."""
    if not torch.is_tensor(wanted):
        return found == wanted
    if not torch.is_tensor(found) or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    is_gradient = name.startswith(("gradient", "hook", "found"))
    tolerance = 1e-8 if dtype == torch.float64 else 3e-2 if is_gradient else 0
    found, wanted = found.double().nan_to_num(0, 0, 0), wanted.double().nan_to_num(0, 0, 0)
    return not wanted.numel() or bool((found - wanted).abs().max() <= tolerance * (1 + wanted.abs().max()))
