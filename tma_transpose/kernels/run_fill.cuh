// The fill that planning/fill.py describes, for runs.cuh: threads compute a tile's values into shared memory.
#pragma once
#include <run_inputs.cuh>
#include <sub_tiles.cuh>

using Flags = bool[kChunk];

__device__ inline unsigned lowBits(int count) { return kWidth == 32 && count == 32 ? ~0u : (1u << count) - 1; }

__device__ inline unsigned rowsWithin(Index length) {
  unsigned clamped = min(max(length, Index(0)), Index(kWidth * Fill::kRowStep));
  return lowBits((clamped + Fill::kRowStep - 1) / Fill::kRowStep);
}

// The fill's first axis may stand for several that lie end to end. The tile holds all but the outermost whole.
__device__ constexpr int outermost(int axis) { return axis == Fill::axis(0) ? Fill::folded(Fill::kFolded - 1) : axis; }

__device__ constexpr int elementsInside(int axis) {
  int elements = 1;
  for (int place = 0; axis == Fill::axis(0) && place < Fill::kFolded - 1; ++place)
    elements *= extentOf(Fill::folded(place));
  return elements;
}

struct SubTile {
  const Tile& tile;
  unsigned first[kRank] = {};  // in the loaded tile
  int taken = kWidth;          // of its rows, in this pass. No bound or quotient of a steady window changes in them.

  __device__ SubTile(const Tile& tile, unsigned number) : tile(tile) {
    unsigned limit = Fill::kSubTiles;
    FOR_RANGE(place, 0, Fill::kAxes) {
      int axis = Fill::axis(place);
      unsigned index = takeDigit(number, limit, Fill::count(axis)) * (place ? 1 : kChunk);
      first[axis] = index + (axis == Fill::kRowAxis) * (index / Fill::kRowStep) * (kWidth - 1) * Fill::kRowStep;
    }
  }

  __device__ static int offset(int axis, int row, int column) {
    return (axis == Fill::kRowAxis) * row * Fill::kRowStep + (axis == Fill::axis(0)) * (column - Fill::kLead);
  }

  // Along the fill's axes.
  __device__ Index sizeAlong(int axis) const { return tile.sizes[outermost(axis)] * elementsInside(axis); }
  __device__ Index indexAlong(int axis, int row, int column) const {
    return tile.first(outermost(axis)) * elementsInside(axis) + Index(first[axis]) + offset(axis, row, column);
  }

  // Along the problem's axes.
  __device__ void locate(int row, int column, Index* at) const {
    FOR_RANGE(axis, 0, kRank) at[axis] = tile.first(axis) + Index(first[axis]) + offset(axis, row, column);
    if constexpr (Fill::kFolded > 1) {
      unsigned rest = first[Fill::axis(0)] + offset(Fill::axis(0), row, column);
      FOR_RANGE(place, 0, Fill::kFolded - 1) {
        at[Fill::folded(place)] = rest % extentOf(Fill::folded(place));
        rest /= extentOf(Fill::folded(place));
      }
      at[outermost(Fill::axis(0))] += rest;
    }
  }

  // From the first element's pointer, so that a row costs one instruction, and a column none.
  template <class Tensor>
  __device__ auto pointer(const Tensor& tensor, int row, int column, const Index* coarse, bool& isInside) const {
    Index at[kRank];
    locate(Tensor::kDivides * row, Tensor::kDivides * column, at);
    auto* corner = tensor.find(at, coarse, isInside);
    if (Tensor::kDivides) return corner;
    long long down = Fill::kRowStep * tensor.step(Fill::kRowAxis), across = tensor.step(Fill::axis(0));
    return corner + row * down + column * across;
  }

  __device__ static int firstAlike(int row, int uncut) { return uncut > 1 ? 0 : row; }

  // Those that it takes now, and that the tensor has. An operand that lacks an axis loads once for all of it.
  __device__ RowBits wantedRows(int row, int column, bool hasRows, bool hasColumns) const {
    Index at[kRank];
    FOR_RANGE(axis, 0, kRank) at[axis] = indexAlong(axis, 0, column - column % Fill::kUnit);
    bool exists = true;
    FOR_RANGE(axis, 0, kRank) {
      if (axis != Fill::kRowAxis && (axis == Fill::axis(0) ? hasColumns : Fill::extent(axis) > 1))
        exists &= Position(at[axis]) < Position(sizeAlong(axis));
    }
    if (!hasRows) return {exists, 1};
    unsigned rows = lowBits(taken) & rowsWithin(sizeAlong(Fill::kRowAxis) - at[Fill::kRowAxis]);
    if (haloOf(outermost(Fill::kRowAxis))) rows &= ~rowsWithin(-at[Fill::kRowAxis]);
    return {exists ? rows : 0, 1u << row};
  }

  // Those that it takes now, and that the tile has.
  __device__ unsigned storedRows(int column, int vector) const {
    unsigned rows = column + vector > Fill::kLead || first[Fill::axis(0)] ? lowBits(taken) : 0;
    FOR_RANGE(axis, 0, kRank) {
      int room = Fill::extent(axis) - offset(axis, 0, column + Fill::kLead);
      if (Fill::lastFirst(axis) + offset(axis, kWidth - 1, Fill::kLead) < room) continue;
      rows &= axis == Fill::kRowAxis ? rowsWithin(room - int(first[axis])) : int(first[axis]) < room ? ~0u : 0;
    }
    return rows;
  }

  template <class Move> __device__ bool isAlikeUpTo(int row, const typename Move::Tensor& tensor) const {
    bool isAlike = true, isInside = true;
    FOR_RANGE(group, 0, kChunk / Move::kUncutColumns) {
      Index at[2][kRank], states[2][Move::kTests];
      FOR_RANGE(side, 0, 2) {
        locate(side * row, group * Move::kUncutColumns, at[side]);
        tensor.find(at[side], at[side], isInside, states[side]);
      }
      FOR_RANGE(test, 0, Move::kTests) isAlike &= states[0][test] == states[1][test];
    }
    return isAlike;
  }
};

template <class Move> struct Loaded {
  using Base = Lines<Move>;
  const typename Move::Tensor& tensor;
  typename Base::Access held[Base::kLines][Base::kAccesses];

  // The first of each row brings the row's sectors in, so all of those go first.
  __device__ void load(const SubTile& sub) {
    FOR_RANGE(access, 0, Base::kAccesses) FOR_RANGE(line, 0, Base::kLines)
      held[line][access] = Base::load(tensor, sub, line, access * Move::kVector);
  }

  __device__ auto at(int row, int column) const { return Base::at(held, row, column); }
  __device__ void store(const SubTile&, const Flags&) const {}
};

template <class Load, class Value, int kVector> struct Filled {
  const Input<Load>& input;
  Value values[kWidth][kChunk];

  __device__ void load(const SubTile&) const {}
  __device__ Value& at(int row, int column) { return values[row][column]; }

  __device__ void store(const SubTile& sub, const Flags& isWanted) const {
    FOR_RANGE(row, 0, kWidth) FOR_RANGE(access, 0, kChunk / kVector) {
      int column = access * kVector;
      unsigned address = sharedAddress(sub.tile.shared) + input.cornerOffset();
      FOR_RANGE(axis, 0, kRank) address += input.sharedOffset(axis, sub.first[axis] + sub.offset(axis, row, column));
      auto word = Vector<typename Load::Type, kVector>::packing(values[row] + column).word();
      storeSharedIf(isWanted[column] ? sub.storedRows(column, kVector) : 0, 1u << row, address, word);
    }
  }

  __device__ void finish(const Tile&) const {}
};

template <class Move> struct Amax {
  const Strided& cell;
  float sizes[kWidth][kChunk], largest = 0;

  __device__ void load(const SubTile&) const {}
  __device__ float& at(int row, int column) { return sizes[row][column]; }

  __device__ void store(const SubTile& sub, const Flags& isWanted) {
    FOR_RANGE(row, 0, kWidth) FOR_RANGE(column, 0, kChunk) {
      auto [rows, bit] = sub.wantedRows(row, column, true, true);
      if ((isWanted[column] ? rows : 0) & bit) largest = maxOrNan(largest, sizes[row][column]);
    }
  }

  __device__ void finish(const Tile& tile) const {
    int bits = blockMaximum(bitCast<int>(largest), tile.shared + Move::kSharedOffset);
    if (threadIdx.x == kThreads - 1) raiseGlobal(cell.data, bits);
  }
};

// `parts` offers each part in turn, until each column has had one.
template <class Parts, class... Results>
__device__ __forceinline__ void fillRows(const SubTile& sub, const Parts& parts, Results&... results) {
  Flags isDone = {};
  auto take = [&](auto holds, const auto& program, auto&&... operands) {
    Flags isWanted;
    bool isAnyWanted = false, isAllDone = true;
    FOR_RANGE(column, 0, kChunk) {
      isAnyWanted |= isWanted[column] = !isDone[column] & holds(sub, 0, column);
      isAllDone &= isDone[column] |= isWanted[column];
    }
    if (isAnyWanted) {
      (operands.load(sub), ...);
      if constexpr (Fill::kLoadsAtOnce) endLoads();
      FOR_RANGE(row, 0, kWidth) FOR_RANGE(column, 0, kChunk) program.apply(operands.at(row, column)...);
      (operands.store(sub, isWanted), ...);
    }
    return isAllDone;
  };
  parts(take, results...);
}

// Most sub-tiles are alike in all their rows. The others are taken in several passes.
template <class Alike, class Parts, class... Results>
__device__ __forceinline__ void fillTile(const Tile& tile, const Alike& isAlike, const Parts& parts,
                                         Results... results) {
#pragma unroll 1
  for (unsigned step = 0; step < (Fill::kSubTiles + kThreads - 1) / kThreads; ++step) {
    unsigned number = step * kThreads + threadIdx.x;
    if (Fill::kSubTiles % kThreads && number >= Fill::kSubTiles) break;
    SubTile sub(tile, number);
#pragma unroll 1
    for (int left = kWidth; left > 0; left -= sub.taken) {
      sub.taken = left;
      if (!isAlike(sub, left - 1)) {
#pragma unroll 1
        for (sub.taken = 1; isAlike(sub, sub.taken);) ++sub.taken;
      }
      fillRows(sub, parts, results...);
      sub.first[Fill::kRowAxis] += sub.taken * Fill::kRowStep;
    }
  }
  (results.finish(tile), ...);
}
