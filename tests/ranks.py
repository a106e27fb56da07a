"""Two processes over gloo, whose kernels run in the emulator."""

import os

import pytest
import torch
import torch.distributed as dist
from emulator import EmulatedLauncher

from tma_transpose.planning.gpu import H100
from tma_transpose.pytorch import cast, permute, quantize
from tma_transpose.pytorch.portable import call_or_none
from tma_transpose.runtime import launch


def spawn(function, folder, *arguments):
    """How many of them came to their end."""
    torch.multiprocessing.spawn(function, (folder / "meeting", *arguments), nprocs=2)
    return len(list(folder.glob("done*")))


def join(rank, meeting):
    """With PyTorch's ways taken out, only our kernels can answer."""
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    launch.gpu_of, launch.Launcher = lambda device: H100, EmulatedLauncher
    quantize.quantize_in_torch = permute._copy_in_torch = None
    cast.call_or_none = lambda *given: call_or_none(*given) or pytest.fail("PyTorch would cast")


def leave(rank, meeting):
    dist.barrier()
    meeting.with_name(f"done{rank}").touch()
    os._exit(0)  # on a busy machine, the interpreter's own exit can abort
