"""Two real processes over gloo get the gradients of one."""

import copy

import pytest
import torch
from fp8_reference import RECIPES, assert_near
from ranks import join, leave, spawn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tma_transpose as tt

# bfloat16 rounds the results of "row" before the ranks add them, and a value may then fall to the next in fp8.
SHARES = {"tensor": 1e-3, "row": 0.02, "block": 1e-3}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def one_rank(rank, meeting, way):
    join(rank, meeting)
    mesh = init_device_mesh("cpu", (2,))
    for recipe in RECIPES:
        torch.manual_seed(0)
        alone = tt.fp8.convert(nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)), recipe)
        model, (x, gradient) = copy.deepcopy(alone), torch.randn(2, 2, 50, 128)
        (expected := alone(x.requires_grad_())).backward(gradient)
        own = slice(None) if way in ("tensor", "compiled tensor") else rank
        if way == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        elif way == "fsdp":
            for part in (model[0], model[2], model):
                fully_shard(part, mesh=mesh, reshard_after_forward=True)
        else:
            ends = {"input_layouts": Shard(0)}, {"output_layouts": Shard(0)}
            first, last = ends if way == "sequence" else ({}, {})
            parallelize_module(model, mesh, {"0": ColwiseParallel(**first), "2": RowwiseParallel(**last)})
            own = slice(rank, rank + 1) if way == "sequence" else own
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if way == "compiled tensor" else model
        y = run(mine := x.detach()[own].requires_grad_())
        y.backward(gradient[own])
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        averaged = 2 if way in ("ddp", "fsdp") else 1
        for found, wanted in ((y, expected[own]), (mine.grad, x.grad[own])):
            assert_near(found, wanted, SHARES[recipe])
        for found, wanted in pairs:
            assert_near(whole(found.grad) * averaged, wanted.grad, SHARES[recipe])
    leave(rank, meeting)


@pytest.mark.long
@pytest.mark.parametrize("way", ["ddp", "fsdp", "tensor", "sequence", "compiled tensor"])
def test_each_recipe(way, tmp_path):
    assert spawn(one_rank, tmp_path, way) == 2
