"""A DTensor is permuted and quantized shard by shard."""

import pytest
import torch
from quantizing import BLOCKS, assert_same, awkward, reference
from ranks import join, leave, spawn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import tma_transpose as tt


def one_rank(rank, meeting):
    join(rank, meeting)
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(7.0 * 4 * 5).view(7, 4, 5)
    tensors = [distribute_tensor(whole, mesh, [place]) for place in (Shard(0), Shard(2), Replicate())]
    tensors.append(DTensor.from_local(whole / 2, mesh, [Partial()]))
    for x, placement in zip(tensors, (Shard(1), Shard(0), Replicate(), Partial()), strict=True):
        with CommDebugMode() as traffic:
            found = tt.permute(x.requires_grad_(), (2, 0, 1))
        assert traffic.get_total_counts() == 0 and found.placements == (placement,)
        assert found.is_contiguous() and found.to_local().is_contiguous()
        assert torch.equal(found.full_tensor(), whole.permute(2, 0, 1))
        (found.full_tensor() * whole.permute(2, 0, 1)).sum().backward()
        assert torch.equal(x.grad.full_tensor(), whole)
    _, crossed = tt.cast_transpose(tensors[0].detach(), torch.float16, 2.0)
    assert torch.equal(crossed.full_tensor(), (whole * 2).half().mT)
    leave(rank, meeting)


@pytest.mark.long
def test_two_processes_permute_their_shards_with_no_communication(tmp_path):
    assert spawn(one_rank, tmp_path) == 2


def gathered(found):
    """gloo has no collective for fp8."""

    def whole(part):
        local = part.to_local().contiguous().view(torch.uint8 if part.dtype.itemsize == 1 else part.dtype)
        strides = torch.empty(part.shape).stride()
        return (
            DTensor.from_local(local, part.device_mesh, part.placements, shape=part.shape, stride=strides)
            .full_tensor()
            .contiguous()
            .view(part.dtype)
        )

    return tt.Quantized(*(None if part is None else whole(part) for part in found))


def quantizing_rank(rank, meeting):
    join(rank, meeting)
    torch.manual_seed(0)
    mesh, whole = init_device_mesh("cpu", (2,)), awkward((2, 256, 255), torch.bfloat16, finite=True)
    whole[1, 200, 3] = torch.nan

    def check(x, place, block, collectives, **options):
        sharded = distribute_tensor(x, mesh, [place])
        with CommDebugMode() as traffic:
            found = tt.quantize(sharded, block, **options)
        assert traffic.get_total_counts() == collectives
        assert_same(gathered(found), reference(x, block, **options))

    for block in BLOCKS:
        for place in (Shard(0), Shard(1), Shard(2), Replicate()):
            check(whole, place, block, int(isinstance(block, str) and place in (Shard(1), Shard(2))))
    for block in ("tensor", "row"):
        for place in (Shard(0), Shard(1)):
            check(whole[1], place, block, 1, offsets=torch.tensor([5, 5, 200, 250], dtype=torch.int32))
    check(whole[:, :200], Shard(1), (1, 128), 0, layouts="plain")
    check(whole, Shard(2), "row", 1, pad_to=48)
    check(whole, Shard(0), (1, 32), 0, swizzle=True)
    halves = DTensor.from_local(whole[0].float() / 2, mesh, [Partial()])
    assert_same(gathered(tt.quantize(halves, "row")), reference(whole[0], "row"))

    rows = distribute_tensor(whole[:, :200], mesh, [Shard(1)])
    for block, options, cause in (
        ((1, 128), {}, "100 rows, which would cut a block of 128"),
        ((1, 32), {"layouts": "plain", "swizzle": True}, "the rows of x are sharded"),
        ("row", {"pad_to": 16}, "pad_to=16 would add rows"),
    ):
        with pytest.raises(ValueError, match=cause):
            tt.quantize(rows, block, **options)
    for matrix in whole:
        tt.cast_transpose(distribute_tensor(matrix, mesh, [Shard(0)]), torch.float16, amax=(amax := torch.zeros(1)))
        torch.testing.assert_close(amax[0], matrix.float().abs().max(), rtol=0, atol=0, equal_nan=True)
    x, factors = torch.randn(256, 256), torch.randn(256, 1)
    for place in (Shard(0), Shard(1)):
        sharded = distribute_tensor(x, mesh, [place])
        for scale in (factors, distribute_tensor(factors, mesh, [Shard(0)])):
            plain, transposed = (part.full_tensor() for part in tt.cast_transpose(sharded, torch.float16, scale))
            assert torch.equal(plain, (x * factors).half()) and torch.equal(transposed, plain.T)

    def each_call(x):
        return tt.quantize(x, "row"), tt.quantize(x, (1, 128)), tt.cast_transpose(x, x.dtype, 2.0)[1], tt.transpose(x)

    by_rows, by_blocks, doubled, moved = torch.compile(each_call, fullgraph=True, backend="aot_eager")(sharded)
    assert_same(gathered(by_rows), reference(x, "row"))
    assert_same(gathered(by_blocks), reference(x, (1, 128)))
    assert torch.equal(doubled.full_tensor(), 2 * x.T) and torch.equal(moved.full_tensor(), x.T)
    leave(rank, meeting)


@pytest.mark.long
def test_two_processes_quantize_their_shards_as_the_whole_tensor(tmp_path):
    assert spawn(quantizing_rank, tmp_path) == 2
