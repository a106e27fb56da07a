// Part of blocks.cuh: a thread's 8 x 8 values, from the inputs through the program into registers.
#pragma once
#include <grid.cuh>

constexpr int kSide = 128, kSub = 8, kSubs = kSide / kSub;

__device__ inline int subRow() { return threadIdx.x % kThreads / kSubs; }
__device__ inline int subColumn() { return threadIdx.x % kSubs; }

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
  __device__ void load(const Tile& tile, int firstRow = 0) {
    Index last[] = {this->tensor.sizes[kSwizzled] - (Base::kCrossing ? Move::kVector : 1),
                    this->tensor.sizes[kFree] - (Base::kCrossing ? 1 : Move::kVector)};
    FOR_RANGE(line, 0, Base::kLines) FOR_RANGE(access, 0, Base::kAccesses) {
      int along = access * Move::kVector;
      if (Base::kLines > 1 && (line < firstRow || line >= firstRow + kRowsAtOnce)) continue;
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

  __device__ auto at(int row, int column) const { return Base::at(held, row, column); }
  __device__ void store(const Tile&) const {}
};

template <class Move> struct Output : Operand<Move> {
  using Base = Lines<Move>;
  typename Move::Value values[kSub][kSub];

  __device__ void load(const Tile&, int = 0) const {}
  __device__ auto& at(int row, int column) { return Base::kCrossing ? values[column][row] : values[row][column]; }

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

// What is quantized, rounded to x's dtype. Halves stay in pairs, whose maxima take one instruction.
struct Values {
  static constexpr int kPerRegister = 4 / sizeof(Held), kRegisters = kSub / kPerRegister;
  static constexpr unsigned kNoSign = kPerRegister == 2 ? 0x7fff7fff : 0x7fffffff;
  using Register = Vector<Held, kPerRegister>;
  unsigned registers[kSub][kRegisters];

  template <class Program, class... Operands>
  __device__ void computeRow(int row, bool isWanted, const Program& program, Operands&... operands) {
    Computed computed[kSub];
    FOR_RANGE(column, 0, kSub) program.apply(operands.at(row, column)..., computed[column]);
    FOR_RANGE(i, 0, kRegisters) {
      unsigned word = Register::packing(computed + i * kPerRegister).word();
      registers[row][i] = isWanted ? word : registers[row][i];
    }
  }

  // Each row lies in one part. A branch for each row would keep their arithmetic from overlapping.
  template <class Parts, class... Outputs>
  __device__ void computeParts(const Tile& tile, const Index* sizes, const Parts& parts, Outputs&... outputs) {
    Index last[] = {sizes[kSwizzled] - 1, sizes[kFree] - 1};
    bool isDone[kSub] = {};
    auto take = [&](auto holds, const auto& program, auto&&... operands) {
      bool isAllDone = true;
      FOR_RANGE(batch, 0, kSub / kRowsAtOnce) {
        bool isWanted[kSub], isAnyWanted = false;
        int first = batch * kRowsAtOnce;
        FOR_RANGE(row, first, first + kRowsAtOnce) {
          isAnyWanted |= isWanted[row] = !isDone[row] & holds(cornerOf(tile, last), row, 0);
          isAllDone &= isDone[row] |= isWanted[row];
        }
        if (!isAnyWanted) continue;
        (operands.load(tile, first), ...);
        FOR_RANGE(row, first, first + kRowsAtOnce)
          if (!sizeof...(Outputs) || isWanted[row]) computeRow(row, isWanted[row], program, operands...);
      }
      return isAllDone;
    };
    parts(take, outputs...);
  }

  __device__ void zeroOutside(const Tile& filled) {
    if (filled.rows == kSide && filled.columns == kSide) return;
    FOR_RANGE(i, 0, kRegisters) {
      int inside = filled.columns - subColumn() * kSub - i * kPerRegister;
      unsigned kept = inside >= kPerRegister ? ~0u : inside > 0 ? 0xffff : 0;
      FOR_RANGE(row, 0, kSub) registers[row][i] &= subRow() * kSub + row < filled.rows ? kept : 0;
    }
  }

  __device__ float at(int row, int column) const {
    return convert<float>(Register::of(registers[row][column / kPerRegister])[column % kPerRegister]);
  }

  __device__ static unsigned larger(unsigned a, unsigned b) { return kPerRegister == 2 ? maxOfPairs(a, b) : max(a, b); }

  __device__ unsigned largestInRow(int row) const {
    unsigned found = registers[row][0] & kNoSign;
    FOR_RANGE(i, 1, kRegisters) found = larger(found, registers[row][i] & kNoSign);
    return found;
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
    return widenedBits(kPerRegister == 2 ? max(found & 0xffff, found >> 16) : found);
  }

  __device__ static int widenedBits(unsigned size) { return bitCast<int>(convert<float>(Register::of(size)[0])); }
};
