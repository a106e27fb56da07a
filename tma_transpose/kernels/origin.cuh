// Where a block's tile starts, in every kernel.
#pragma once

__device__ constexpr int extentOf(int axis) {
  constexpr int tile[] = TILE;
  return tile[axis];
}

// The grid covers kAxes axes, each lengthened by its halo. `x` stands for blockIdx.x.
template <int kAxes, class Halo>
__device__ inline void findOrigin(Index* origin, const Index* sizes, unsigned x, Halo halo) {
  constexpr int order[] = GRID_ORDER;
  unsigned rest = kFlatGrid ? x : blockIdx.z;
  FOR_RANGE(place, 0, kAxes) {
    int axis = order[place];
    unsigned index = place ? blockIdx.y : x;
    if (kFlatGrid || place >= 2) {
      unsigned tiles = (sizes[axis] + halo(axis) + extentOf(axis) - 1) / extentOf(axis);
      index = place == kAxes - 1 ? rest : rest % tiles;
      rest /= tiles;
    }
    origin[axis] = Index(index) * extentOf(axis);
  }
}
