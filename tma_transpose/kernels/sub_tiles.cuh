// What all kernels do with a thread's sub-tile, of kWidth rows by kChunk columns: load it, and find its maximum.
#pragma once

struct RowBits { unsigned rows, bit; };  // the rows to load, and the one that is meant

// An operand's sub-tile is a few lines that run along its own innermost axis.
template <class Move> struct Lines {
  using Access = Vector<typename Move::Type, Move::kVector>;
  using Spaced = Vector<typename Move::Type, Move::kVector * Move::kSpacing>;
  using Word = typename Access::Word;
  static constexpr bool kCrossing = Move::kIsCrossing;
  static constexpr int kRows = Move::kHasSwizzledAxis ? kWidth : 1, kColumns = Move::kHasFreeAxis ? kChunk : 1;
  static constexpr int kLines = kCrossing ? kColumns : kRows, kLength = kCrossing ? kRows : kColumns;
  static constexpr int kAccesses = kLength / Move::kVector;

  // `place` gives the indices of the sub-tile's elements. Equal arguments let the compiler share a window's work.
  template <class Place>
  __device__ static auto find(const typename Move::Tensor& tensor, const Place& place, int row, int column,
                              bool& isInside) {
    Index coarse[kRank];
    place.locate(place.firstAlike(row, Move::kUncutRows), column - column % Move::kUncutColumns, coarse);
    return place.pointer(tensor, row, column, coarse, isInside);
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
    bool isInside = true;
    auto* from = find(tensor, place, row, column, isInside) - Move::kPhase;
    if constexpr (Move::kIsMask) return {isInside};
    auto [rows, bit] = place.wantedRows(row, column, Move::kHasSwizzledAxis, Move::kHasFreeAxis && !Move::kIsEnclosed);
    auto loaded = Spaced::of(loadGlobalIf<typename Spaced::Word>(isInside ? rows : 0, bit, from));
    return loaded.template thinned<Move::kSpacing, Move::kPhase>();
  }

  __device__ static auto at(const Access (&held)[kLines][kAccesses], int row, int column) {
    int line = (kCrossing ? column : row) % kLines, along = (kCrossing ? row : column) % kLength;
    int place = along % Move::kVector;
    return held[line][along / Move::kVector][Move::kIsBackwards ? Move::kVector - 1 - place : place];
  }
};

// Of the bits of floats that have no sign. As integers they are in order, with NaN the largest.
__device__ inline int blockMaximum(int own, char* words) {
  own = __reduce_max_sync(~0u, own);
  if (threadIdx.x % 32 == 0) storeShared(words + threadIdx.x / 32 * 4, own);
  __syncthreads();
  return __reduce_max_sync(~0u, loadShared<int>(words + threadIdx.x % 32 % (kThreads / 32) * 4));
}
