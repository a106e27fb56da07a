// What the tile kernel and the quantizing kernel share: a block's tile of the last two axes.
// The tile's rows lie along the swizzled axis, and its columns along the free one.
#pragma once
#include <origin.cuh>
#include <sub_tiles.cuh>

constexpr int kSwizzled = kRank - 2, kFree = kRank - 1;

struct Tile {
  Index origin[kRank];
  int rows, columns;  // fewer than a whole tile's at the tensor's edges
  char* shared;
};

// Where a sub-tile starts. With `last`, what lies past the tensor's edges stands for the last row or column.
struct Corner {
  const Tile& tile;
  Index row, column;
  const Index* last;

  __device__ static int firstAlike(int down, int uncut) { return down - down % uncut; }
  __device__ static RowBits wantedRows(int, int, bool, bool) { return {1, 1}; }

  __device__ void locate(int down, int across, Index* at) const {
    FOR_RANGE(axis, 0, kSwizzled) at[axis] = tile.origin[axis];
    at[kSwizzled] = last ? min(row + down, last[0]) : row + down;
    at[kFree] = last ? min(column + across, last[1]) : column + across;
  }

  template <class Tensor>
  __device__ auto pointer(const Tensor& tensor, int down, int across, const Index* coarse, bool& isInside) const {
    Index at[kRank];
    locate(down, across, at);
    return tensor.find(at, coarse, isInside);
  }
};

__device__ inline Index matrixAt(const Strided& tensor, const Tile& tile) {
  Index offset = 0;
  FOR_RANGE(axis, 0, kSwizzled) offset += tile.origin[axis] * tensor.strides[axis];
  return offset;
}

__device__ inline Tile findTile(const Index* sizes, char* shared, unsigned x) {
  Tile tile;
  findOrigin<kRank>(tile.origin, sizes, x, [](int) { return 0; });
  tile.rows = min(sizes[kSwizzled] - tile.origin[kSwizzled], Index(extentOf(kSwizzled)));
  tile.columns = min(sizes[kFree] - tile.origin[kFree], Index(extentOf(kFree)));
  tile.shared = shared;
  return tile;
}

// For an operand with no window.
template <class Move> __device__ inline Index rowStride(const Strided& tensor) {
  return Move::kVector > 1 && Move::kIsCrossing ? 1 : Move::kHasSwizzledAxis ? tensor.strides[kSwizzled] : 0;
}

template <class Move> __device__ inline Index columnStride(const Strided& tensor) {
  return Move::kVector > 1 && !Move::kIsCrossing ? 1 : Move::kHasFreeAxis ? tensor.strides[kFree] : 0;
}
