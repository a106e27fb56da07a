"""The choices that make a kernel."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from tma_transpose.errors import InvalidParams

Method = Literal["tma", "registers", "runs", "blocks"]
TileOrder = Literal["output", "input"]
CachePolicy = Literal["normal", "evict_first", "evict_last"]

CHOICES: dict[str, tuple[Any, ...]] = {
    "method": get_args(Method),
    "tile_order": get_args(TileOrder),
    **dict.fromkeys(("cache_policy", "store_cache_policy"), get_args(CachePolicy)),
    **dict.fromkeys(
        ("is_output_smem_transpose", "use_tma_load", "use_tma_store", "interleave_rows", "whole_sectors"), (False, True)
    ),
}


@dataclass(frozen=True, repr=False, kw_only=True)
class TransposeParams:
    """A field left as None is filled in by the heuristic. docs/scheduler.md describes each.

    >>> x = torch.empty(4096, 4096, device="meta")
    >>> params = tt.explain(lambda x: x.T.contiguous(), [x], tt.TransposeParams(use_tma_load=False)).params
    >>> params.is_output_smem_transpose, params.use_tma_store
    (True, True)
    """

    method: Method | None = None
    is_output_smem_transpose: bool | None = None
    use_tma_load: bool | None = None
    use_tma_store: bool | None = None
    tile_size1: int | None = None  # elements along the free side
    tile_size2: int | None = None  # elements along the swizzled side
    chunks_per_thread: int | None = None
    elements_per_chunk: int | None = None  # neighbours along the free side that a thread holds
    sub_tile_width: int | None = None  # neighbours along the swizzled side that a thread holds
    lanes_along_free_side: int | None = None
    interleave_rows: bool | None = None
    whole_sectors: bool | None = None
    tile_order: TileOrder | None = None  # whose contiguous axis neighbouring blocks follow
    cache_policy: CachePolicy | None = None  # of TMA loads
    store_cache_policy: CachePolicy | None = None  # of TMA stores
    resident_blocks: int | None = None  # at most, on one SM

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name in CHOICES:
                if value not in CHOICES[name] or type(value) is not type(CHOICES[name][0]):
                    raise InvalidParams(f"{name}={value!r}: choose from {', '.join(map(repr, CHOICES[name]))}")
            elif type(value) is not int or value < 1:
                raise InvalidParams(f"{name}={value!r}: give an integer of at least 1, or None for the heuristic's")
        if self.method in (None, "tma"):
            self._check_transposing_side()
        for policy, way in (("cache_policy", "use_tma_load"), ("store_cache_policy", "use_tma_store")):
            if getattr(self, policy) not in (None, "normal") and getattr(self, way) is False:
                raise InvalidParams(
                    f"{policy}={getattr(self, policy)!r} with {way}=False: only TMA copies take an L2 policy. "
                    f"Drop it, or set {way}=True."
                )

    def _check_transposing_side(self) -> None:
        if self.is_output_smem_transpose is True and self.use_tma_store is False:
            raise InvalidParams(
                "is_output_smem_transpose=True with use_tma_store=False: the transposed tile leaves shared memory "
                "by a TMA store. Set use_tma_store=True, or is_output_smem_transpose=False."
            )
        if self.is_output_smem_transpose is False and self.use_tma_load is False:
            raise InvalidParams(
                "is_output_smem_transpose=False with use_tma_load=False: the tile to transpose enters shared memory "
                "by a TMA load. Set use_tma_load=True, or is_output_smem_transpose=True."
            )

    def given(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    def filled(self, **defaults: Any) -> "TransposeParams":
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def __repr__(self) -> str:
        return f"TransposeParams({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"
