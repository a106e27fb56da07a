// Part of blocks.cuh and lines.cuh: a thread's rows of 8 values, while their scales are found.
#pragma once
#include <scales.cuh>

constexpr int kSub = 8;

__device__ inline Scale scaleOf(int amax, float floor) {
  return scaleOf<kLargest, kPowerOfTwo>(bitCast<float>(amax), floor);
}

__device__ inline Index offsetAt(const Strided& offsets, Index group) {
  return loadGlobal<int>((int*)offsets.data + group * offsets.strides[0]);
}

// What is quantized, rounded to x's dtype. Halves stay in pairs, whose maxima take one instruction.
struct HeldValues {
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

  __device__ float at(int row, int column) const {
    return convert<float>(Register::of(registers[row][column / kPerRegister])[column % kPerRegister]);
  }

  __device__ static unsigned larger(unsigned a, unsigned b) { return kPerRegister == 2 ? maxOfPairs(a, b) : max(a, b); }

  __device__ unsigned largestInRow(int row) const {
    unsigned found = registers[row][0] & kNoSign;
    FOR_RANGE(i, 1, kRegisters) found = larger(found, registers[row][i] & kNoSign);
    return found;
  }

  __device__ static int widenedBits(unsigned size) { return bitCast<int>(convert<float>(Register::of(size)[0])); }

  __device__ static int largerHalf(unsigned sizes) {
    return widenedBits(kPerRegister == 2 ? max(sizes & 0xffff, sizes >> 16) : sizes);
  }
};
