"""Checks the layout of the dynamic arena, whose base the kernel declares 1024-byte aligned."""

from collections.abc import Sequence
from itertools import pairwise

from tma_transpose.errors import ValidationError
from tma_transpose.planning.gpu import H100, Gpu
from tma_transpose.planning.plan import Buffer, arena_bytes


def check_shared_memory(buffers: Sequence[Buffer], gpu: Gpu = H100, static_bytes: int = 0) -> None:
    """Raises unless the buffers are aligned, lie apart, and fit a block.

    >>> plan = tt.explain(lambda x: x.T.contiguous(), [torch.empty(4096, 4096, device="meta")]).plan
    >>> tt.validators.check_shared_memory(plan.kernel.buffers, plan.gpu)
    """
    if static_bytes:
        raise ValidationError(f"the kernel has {static_bytes} bytes of static shared memory, which shift the arena")
    for buffer in buffers:
        if buffer.offset % buffer.alignment:
            raise ValidationError(
                f"{buffer.name}: its shared buffer is at offset {buffer.offset}, "
                f"and needs a multiple of {buffer.alignment}"
            )
    for below, above in pairwise(sorted(buffers, key=lambda buffer: buffer.offset)):
        if (end := below.offset + below.size) > above.offset:
            raise ValidationError(f"{below.name} ends at {end}, inside {above.name}, which starts at {above.offset}")
    if (total := arena_bytes(buffers)) > gpu.shared_bytes_per_block:
        raise ValidationError(
            f"the tiles take {total} bytes of shared memory, and a block of the {gpu.name} has "
            f"{gpu.shared_bytes_per_block}. Use a smaller tile_size1 or tile_size2."
        )
