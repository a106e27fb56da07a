"""A DTensor is permuted shard by shard."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import tma_transpose as tt


def one_rank(rank, meeting):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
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
    dist.destroy_process_group()
    meeting.with_name(f"done{rank}").touch()


def test_two_processes_permute_their_shards_with_no_communication(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path / "meeting",), nprocs=2)
    assert len(list(tmp_path.glob("done*"))) == 2
