// What all kernels do with a thread's sub-tile, of kWidth rows by kChunk columns: load it, and find its maximum.
#pragma once

// An operand's sub-tile is a few lines that run along its own innermost axis.
template <class Move> struct Lines {
  using Access = Vector<typename Move::Type, Move::kVector>;
  using Word = typename Access::Word;
  static constexpr bool kCrossing = Move::kIsCrossing;
  static constexpr int kRows = Move::kHasSwizzledAxis ? kWidth : 1, kColumns = Move::kHasFreeAxis ? kChunk : 1;
  static constexpr int kLines = kCrossing ? kColumns : kRows, kLength = kCrossing ? kRows : kColumns;
  static constexpr int kAccesses = kLength / Move::kVector;

  // `place` gives the indices of an element of the sub-tile. Equal arguments let the compiler share the window's work.
  template <class Place>
  __device__ static Index find(const typename Move::Tensor& tensor, const Place& place, int row, int column,
                               bool& isInside) {
    Index at[kRank], coarse[kRank];
    place.locate(row, column, at);
    place.locate(row - row % Move::kUncutRows, column - column % Move::kUncutColumns, coarse);
    return tensor.find(at, coarse, isInside);
  }

  template <class Place>
  __device__ static bool holds(const typename Move::Tensor& tensor, const Place& place, int row, int column) {
    bool isInside = true;
    find(tensor, place, row, column, isInside);
    return isInside;
  }

  // What lies outside the tensor or its window loads as zeros.
  template <class Place>
  __device__ static Access load(const typename Move::Tensor& tensor, const Place& place, int line, int along) {
    int row = kCrossing ? along : line, column = kCrossing ? line : along;
    if constexpr (Move::kIsMask) return {holds(tensor, place, row, column)};
    // The compiler keeps the order of these tests, so what all rows share comes first.
    bool isInside = place.hasColumn(column, Move::kHasFreeAxis);
    Index position = find(tensor, place, row, column, isInside) - Move::kIsBackwards * (Move::kVector - 1);
    isInside &= place.hasRow(row, column, Move::kHasSwizzledAxis);
    return Access::of(loadGlobalIf<Word>(isInside, (typename Move::Type*)tensor.data + position));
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
