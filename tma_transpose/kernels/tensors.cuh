// A tensor as a kernel gets it. runtime/arguments.py packs it, and window_source.py adds a window where it has one.
#pragma once

struct Strided {
  char* data;
  Index sizes[kRank], strides[kRank];
};

// With 32-bit indices, a product and a shift divide.
__device__ inline Position quotient(Position dividend, Index divisor, Index inverse, Index shift) {
  if constexpr (sizeof(Index) == 4) return __umulhi(dividend, inverse) >> shift;
  else return dividend / divisor;
}

__device__ inline Position ramp(Position value) { return max(Index(value), Index(0)); }

// The last member of a table that starts at `place` or before it.
template <int kMembers> __device__ inline Position memberAt(const Index* starts, Index place) {
  Position member = 0;
#pragma unroll
  for (int half = kMembers / 2; half; half /= 2) member += starts[member + half] <= place ? half : 0;
  return member;
}

// A window is alike at two places, and between them, if it has the same `states` at both.
__device__ inline Position noted(Position derived, Index* states, int place) {
  if (states) states[place] = derived;
  return derived;
}

__device__ inline bool isWithin(Position value, Index size, Index* states, int place) {
  constexpr int sign = 8 * sizeof(Index) - 1;
  noted((Index(value) >> sign) + (Index(value - size) >> sign), states, place);
  return value < Position(size);
}
