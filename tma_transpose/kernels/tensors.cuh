// A tensor as a kernel gets it. runtime/arguments.py packs it, and move_source.py adds a window where it has one.
#pragma once

struct Strided {
  char* data;
  Index sizes[kRank], strides[kRank];
};

// `by` has the divisor, and then the factor and the shift that stand for it with 32-bit indices.
__device__ inline Position quotient(Position dividend, const Index* by) {
  if constexpr (sizeof(Index) == 4) return __umulhi(dividend, by[1]) >> by[2];
  else return dividend / by[0];
}

__device__ inline Position ramp(Position value) { return max(Index(value), Index(0)); }
