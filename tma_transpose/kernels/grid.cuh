// What the kernels that carry a program share: a block's tile of the last two axes, and a thread's sub-tile of it.
// The tile's rows lie along the swizzled axis, and its columns along the free one.
#pragma once
constexpr int kSwizzled = kRank - 2, kFree = kRank - 1;

struct Tile {
  Index origin[kRank];
  int rows, columns;  // fewer than a whole tile's at the tensor's edges
  char* shared;
};

struct Strided {
  char* data;
  Index sizes[kRank], strides[kRank];

  __device__ Index matrixAt(const Tile& tile) const {
    Index offset = 0;
    FOR_RANGE(axis, 0, kSwizzled) offset += tile.origin[axis] * strides[axis];
    return offset;
  }
};

template <class Chain> struct Tensor : Strided { Chain chain; };
template <> struct Tensor<NoStages> : Strided {};

// `x` stands for blockIdx.x.
__device__ inline Tile findTile(const Index* sizes, char* shared, unsigned x) {
  constexpr int order[] = GRID_ORDER, extents[] = TILE;
  Tile tile;
  unsigned rest = kFlatGrid ? x : blockIdx.z;
  FOR_RANGE(place, 0, kRank) {
    int axis = order[place];
    unsigned index = place ? blockIdx.y : x;
    if (kFlatGrid || place >= 2) {
      unsigned tiles = (sizes[axis] + extents[axis] - 1) / extents[axis];
      index = place == kRank - 1 ? rest : rest % tiles;
      rest /= tiles;
    }
    tile.origin[axis] = Index(index) * extents[axis];
  }
  tile.rows = min(sizes[kSwizzled] - tile.origin[kSwizzled], Index(extents[kSwizzled]));
  tile.columns = min(sizes[kFree] - tile.origin[kFree], Index(extents[kFree]));
  tile.shared = shared;
  return tile;
}

// An operand's sub-tile, of kWidth rows by kChunk columns, is a few lines that run along its own innermost axis.
template <class Move> struct Lines {
  using Access = Vector<typename Move::Type, Move::kVector>;
  using Word = typename Access::Word;
  static constexpr bool kCrossing = Move::kIsCrossing;
  static constexpr int kRows = Move::kHasSwizzledAxis ? kWidth : 1, kColumns = Move::kHasFreeAxis ? kChunk : 1;
  static constexpr int kLines = kCrossing ? kColumns : kRows, kLength = kCrossing ? kRows : kColumns;
  static constexpr int kAccesses = kLength / Move::kVector;
  static constexpr bool kHasStages = !kIsSame<typename Move::Chain, NoStages>;
  static constexpr bool kIsDense = Move::kVector > 1 && !kHasStages;

  __device__ static Index rowStride(const Strided& tensor) {
    return kIsDense && kCrossing ? 1 : Move::kHasSwizzledAxis ? tensor.strides[kSwizzled] : 0;
  }

  __device__ static Index columnStride(const Strided& tensor) {
    return kIsDense && !kCrossing ? 1 : Move::kHasFreeAxis ? tensor.strides[kFree] : 0;
  }

  // What lies outside its stages loads as zeros.
  __device__ static Access load(const Tensor<typename Move::Chain>& tensor, Index position) {
    bool isInside = true;
    if constexpr (kHasStages)
      position = tensor.chain.follow(position, isInside) - Move::kIsBackwards * (Move::kVector - 1);
    Access access = {};
    if constexpr (Move::kIsMask) access.registers[0] = isInside;
    else if (isInside) access = Access::of(loadGlobal<Word>((typename Move::Type*)tensor.data + position));
    return access;
  }

  __device__ static auto at(const Access (&held)[kLines][kAccesses], int row, int column) {
    int line = (kCrossing ? column : row) % kLines, along = (kCrossing ? row : column) % kLength;
    if (Move::kIsBackwards) along ^= Move::kVector - 1;
    return held[line][along / Move::kVector][Move::kIsMask ? 0 : along % Move::kVector];
  }
};

// Of the bits of floats that have no sign. As integers they are in order, with NaN the largest.
__device__ inline int blockMaximum(int own, char* words) {
  own = __reduce_max_sync(~0u, own);
  if (threadIdx.x % 32 == 0) storeShared(words + threadIdx.x / 32 * 4, own);
  __syncthreads();
  return __reduce_max_sync(~0u, loadShared<int>(words + threadIdx.x % 32 % (kThreads / 32) * 4));
}
