// Part of blocks.cuh: a thread's 8 x 8 values, from the inputs through the program into registers.
#pragma once
#include <grid.cuh>
#include <held_values.cuh>

constexpr int kSide = 128, kSubs = kSide / kSub;

__device__ inline int halfWarp() { return threadIdx.x % kThreads / kSubs; }
__device__ inline int halfLane() { return threadIdx.x % kSubs; }

// Narrow warps trade the top bit of a sub-tile's row for that of its column, which keeps them off each other's banks.
__device__ inline int traded() { return kHasNarrowWarps ? (halfWarp() ^ halfLane()) & kSubs / 2 : 0; }
__device__ inline int subRow() { return halfWarp() ^ traded(); }
__device__ inline int subColumn() { return halfLane() ^ traded(); }

__device__ inline Corner cornerOf(const Tile& tile, const Index* last) {
  return {tile, tile.origin[kSwizzled] + subRow() * kSub, tile.origin[kFree] + subColumn() * kSub, last};
}

// A tile's rows may run past x's, into padding, or start and end with a group.
template <class Move> struct Operand {
  using Base = Lines<Move>;
  const typename Move::Tensor& tensor;

  __device__ static Index rowOf(const Tile& tile, int line, int along) {
    return tile.origin[kSwizzled] + subRow() * kSub + (Base::kCrossing ? along : line);
  }

  __device__ static Index columnOf(const Tile& tile, int line, int along) {
    return tile.origin[kFree] + subColumn() * kSub + (Base::kCrossing ? line : along);
  }

  __device__ Index position(const Tile& tile, Index row, Index column) const {
    return matrixAt(tensor, tile) + column * columnStride<Move>(tensor) + row * rowStride<Move>(tensor);
  }
};

template <class Move> struct Input : Operand<Move> {
  using Base = Lines<Move>;
  typename Base::Access held[Base::kLines][Base::kAccesses];

  // Past an edge it reads the last vector again, which spares every load a branch.
  __device__ void load(Tile tile, int firstRow = 0) {
    Index last[] = {this->tensor.sizes[kSwizzled] - (Base::kCrossing ? Move::kVector : 1),
                    this->tensor.sizes[kFree] - (Base::kCrossing ? 1 : Move::kVector)};
    tile.origin[kSwizzled] += firstRow;
    FOR_RANGE(line, 0, Base::kLines) FOR_RANGE(access, 0, Base::kAccesses) {
      int along = access * Move::kVector;
      if (line >= kRowsAtOnce) continue;
      if constexpr (Move::kHasWindow) {
        held[line][access] = Base::load(this->tensor, cornerOf(tile, last), line, along);
      } else {
        Index row = min(this->rowOf(tile, line, along), last[0]);
        Index column = min(this->columnOf(tile, line, along), last[1]);
        auto* from = (typename Move::Type*)this->tensor.data + this->position(tile, row, column);
        held[line][access] = Base::Access::of(loadGlobal<typename Base::Word>(from));
      }
    }
  }

  // The rows that wait for a later batch, so that it finds them in L2.
  __device__ void fetchAhead(const Tile& tile) const {
    if constexpr (Move::kHasWindow && Base::kLines > 1 && Base::kLength > 1 && !Move::kIsMask) {
      Index last[] = {this->tensor.sizes[kSwizzled] - 1, this->tensor.sizes[kFree] - Move::kVector};
      FOR_RANGE(line, kRowsAtOnce, kSub) {
        bool isInside = true;
        auto* from = Base::find(this->tensor, cornerOf(tile, last), line, 0, isInside);
        if (isInside) fetchIntoL2(from);
      }
    }
  }

  __device__ auto at(int row, int column) const { return Base::at(held, row, column); }
  __device__ void store(const Tile&) const {}
};

template <class Move> struct Output : Operand<Move> {
  using Base = Lines<Move>;
  typename Move::Value values[kSub][kSub];
  int first;

  __device__ void load(const Tile&, int firstRow = 0) { first = firstRow; }
  __device__ void fetchAhead(const Tile&) const {}

  __device__ auto& at(int row, int column) {
    return Base::kCrossing ? values[column][first + row] : values[first + row][column];
  }

  __device__ void store(const Tile& filled) const {
    FOR_RANGE(line, 0, kSub) FOR_RANGE(access, 0, Base::kAccesses) {
      int along = access * Move::kVector;
      Index row = this->rowOf(filled, line, along), column = this->columnOf(filled, line, along);
      auto* to = (typename Move::Type*)this->tensor.data + this->position(filled, row, column);
      if (row < filled.origin[kSwizzled] + filled.rows && column < filled.origin[kFree] + filled.columns)
        storeGlobal(to, Base::Access::packing(values[line] + along).word());
    }
  }
};

struct Values : HeldValues {
  // Each row lies in one part. A branch for each row would keep their arithmetic from overlapping.
  template <class Parts, class... Outputs>
  __device__ void computeParts(const Tile& tile, const Index* sizes, const Parts& parts, Outputs&... outputs) {
    Index last[] = {sizes[kSwizzled] - 1, sizes[kFree] - 1};
    unsigned left = (1 << kSub) - 1;
    auto take = [&](auto holds, const auto& program, auto&&... operands) {
      unsigned wanted = 0;
      FOR_RANGE(row, 0, kSub) wanted |= unsigned(holds(cornerOf(tile, last), row, 0)) << row;
      if (!(wanted &= left)) return false;
      (operands.fetchAhead(tile), ...);
      // As a loop it holds one batch's addresses, and not all. An output's registers need literal indices.
#pragma unroll(sizeof...(Outputs) ? kSub : 1)
      for (int first = 0; first < kSub; first += kRowsAtOnce) {
        (operands.load(tile, first), ...);
        FOR_RANGE(row, 0, kRowsAtOnce) {
          bool isWanted = wanted >> (first + row) & 1;
          if (!sizeof...(Outputs) || isWanted) computeRow(row, isWanted, program, operands...);
        }
        rotate();
      }
      return !(left &= ~wanted);
    };
    parts(take, outputs...);
  }

  // Brings the next batch's rows to the front.
  __device__ void rotate() {
    const HeldValues before = *this;
    FOR_RANGE(row, 0, kSub) FOR_RANGE(i, 0, kRegisters)
      registers[row][i] = before.registers[(row + kRowsAtOnce) % kSub][i];
  }

  __device__ void zeroOutside(const Tile& filled) {
    if (filled.rows == kSide && filled.columns == kSide) return;
    FOR_RANGE(i, 0, kRegisters) {
      int inside = filled.columns - subColumn() * kSub - i * kPerRegister;
      unsigned kept = inside >= kPerRegister ? ~0u : inside > 0 ? 0xffff : 0;
      FOR_RANGE(row, 0, kSub) registers[row][i] &= subRow() * kSub + row < filled.rows ? kept : 0;
    }
  }

  // The largest sizes in the rows, or in the columns, that register i of a line of 8 stands for.
  __device__ unsigned largest(bool inColumns, int i) const {
    if (inColumns) {
      unsigned found = registers[0][i] & kNoSign;
      FOR_RANGE(row, 1, kSub) found = larger(found, registers[row][i] & kNoSign);
      return found;
    }
    if (kPerRegister == 1) return largestInRow(i);
    unsigned first = largestInRow(2 * i), second = largestInRow(2 * i + 1);
    return larger(__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
  }

  // As a float's bits.
  __device__ int largest() const {
    unsigned found = largest(true, 0);
    FOR_RANGE(i, 1, kRegisters) found = larger(found, largest(true, i));
    return largerHalf(found);
  }
};
