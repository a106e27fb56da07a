"""What nvFuser's other options mean for our kernel."""

from functools import lru_cache

from tma_transpose.errors import Unsupported
from tma_transpose.nvfuser.environment import listed_options

# Options that steer only stock schedulers, or operations that we decline, have no flags.
ENABLED = {
    "kernel_lineinfo": ("--generate-line-info",),
    **dict.fromkeys(("fuse_matmul", "fuse_multiple_matmuls", "cutlass_scheduler", "id_model_extra_validation"), ()),
    **dict.fromkeys(("tma_pointwise", "tma_inner_persistent", "tma_reduction", "ws_normalization"), ()),
    **dict.fromkeys(("memory_promotion", "reuse_zeroed_memory", "kernel_db"), ()),
}
DISABLED = {
    "fma": ("--fmad=false",),
    **dict.fromkeys(("matmul_expr_eval", "greedy_scheduler", "resize_scheduler", "fallback", "multidevice"), ()),
    **dict.fromkeys(("grouped_grid_welford_outer_opt", "welford_vectorization", "magic_zero"), ()),
    **dict.fromkeys(("parallel_compile", "kernel_reuse", "nvrtc_caching", "nvtx", "python_inline_definitions"), ()),
}
# They watch or steer nvFuser's own compilation, which our kernels do not pass through.
STOCK_VARIABLES = ("NVFUSER_DUMP", "NVFUSER_MAX_REG_COUNT", "NVFUSER_JIT_OPT_LEVEL", "NVFUSER_EXTERNAL_SRC")


@lru_cache(maxsize=64)
def compiler_options(enable: tuple[str, ...], disable: tuple[str, ...]) -> tuple[str, ...]:
    """NVRTC's flags. Any other option, a misspelt one too, is for stock nvFuser to honour or refuse.

    Like nvFuser, this reads the environment once.
    """
    if variable := next(filter(listed_options, STOCK_VARIABLES), None):
        raise Unsupported(f"only nvFuser's own schedulers can honour {variable}")
    flags: set[str] = set()
    for known, options, variable in ((ENABLED, enable, "NVFUSER_ENABLE"), (DISABLED, disable, "NVFUSER_DISABLE")):
        for option in (*options, *listed_options(variable)):
            if option not in known:
                raise Unsupported(f"only nvFuser's own schedulers can honour the option {option!r}")
            flags.update(known[option])
    return tuple(sorted(flags))
