// The fill that planning/fill.py describes, for runs.cuh: threads compute a tile's values into shared memory.
#pragma once
#include <run_inputs.cuh>
#include <sub_tiles.cuh>

using Flags = bool[kWidth][kChunk];

struct SubTile {
  const Tile& tile;
  unsigned first[kRank] = {};  // in the loaded tile

  __device__ SubTile(const Tile& tile, unsigned number) : tile(tile) {
    FOR_RANGE(place, 0, Fill::kAxes) {
      int axis = Fill::axis(place);
      first[axis] = number % Fill::count(axis) * (place ? 1 : kChunk);
      number /= Fill::count(axis);
    }
  }

  __device__ static constexpr int offset(int axis, int row, int column) {
    return (axis == Fill::kRowAxis) * row * Fill::kRowStep + (axis == Fill::axis(0)) * column;
  }

  __device__ bool isInTile(int row, int column) const {
    bool isInside = true;
    FOR_RANGE(axis, 0, kRank) {
      int room = Fill::extent(axis) - offset(axis, row, column);
      if ((Fill::count(axis) - 1) * (axis == Fill::axis(0) ? kChunk : 1) >= room) isInside &= int(first[axis]) < room;
    }
    return isInside;
  }

  __device__ void locate(int row, int column, Index* at) const {
    FOR_RANGE(axis, 0, kRank) at[axis] = tile.first(axis) + Index(first[axis]) + offset(axis, row, column);
  }

  __device__ bool isInTensor(int axis, int row, int column) const {
    Index index = tile.first(axis) + Index(first[axis]);
    int further = offset(axis, row, column - column % Fill::kUnit);
    if (haloOf(axis)) return Position(index + further) < Position(tile.sizes[axis]);
    return (Fill::extent(axis) == 1 && !further) || further < tile.sizes[axis] - index;
  }

  // An operand that lacks the axis of the columns, or that of the rows, loads once for all of them.
  __device__ bool hasColumn(int column, bool hasAxis) const {
    bool exists = true;
    FOR_RANGE(axis, 0, kRank)
      if (axis != Fill::kRowAxis && (hasAxis || axis != Fill::axis(0))) exists &= isInTensor(axis, 0, column);
    return exists;
  }

  __device__ bool hasRow(int row, int column, bool hasAxis) const {
    return !hasAxis || isInTensor(Fill::kRowAxis, row, column);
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
      int column = access * kVector, offset = input.cornerOffset();
      FOR_RANGE(axis, 0, kRank) offset += input.sharedOffset(axis, sub.first[axis] + sub.offset(axis, row, column));
      auto word = Vector<typename Load::Type, kVector>::packing(values[row] + column).word();
      if (isWanted[row][column] && sub.isInTile(row, column)) storeShared(sub.tile.shared + offset, word);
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
    FOR_RANGE(row, 0, kWidth) FOR_RANGE(column, 0, kChunk)
      if (sub.hasColumn(column, true) & sub.hasRow(row, column, true) & isWanted[row][column])
        largest = maxOrNan(largest, sizes[row][column]);
  }

  __device__ void finish(const Tile& tile) const {
    int bits = blockMaximum(bitCast<int>(largest), tile.shared + Move::kSharedOffset);
    if (threadIdx.x == kThreads - 1) raiseGlobal(cell.data, bits);
  }
};

// `parts` offers each part in turn, until none of the sub-tile is left.
template <class Parts, class... Results>
__device__ __forceinline__ void fillTile(const Tile& tile, const Parts& parts, Results... results) {
#pragma unroll 1
  for (unsigned step = 0; step < (Fill::kSubTiles + kThreads - 1) / kThreads; ++step) {
    unsigned number = step * kThreads + threadIdx.x;
    if (Fill::kSubTiles % kThreads && number >= Fill::kSubTiles) break;
    const SubTile sub(tile, number);
    Flags isDone = {};
    auto take = [&](auto holds, const auto& program, auto&&... operands) {
      Flags isWanted;
      bool isAnyWanted = false, isAllDone = true;
      FOR_RANGE(row, 0, kWidth) FOR_RANGE(column, 0, kChunk) {
        isAnyWanted |= isWanted[row][column] = !isDone[row][column] & holds(sub, row, column);
        isAllDone &= isDone[row][column] |= isWanted[row][column];
      }
      if (isAnyWanted) {
        (operands.load(sub), ...);
        FOR_RANGE(row, 0, kWidth) FOR_RANGE(column, 0, kChunk) program.apply(operands.at(row, column)...);
        (operands.store(sub, isWanted), ...);
      }
      return isAllDone;
    };
    parts(take, results...);
  }
  (results.finish(tile), ...);
}
