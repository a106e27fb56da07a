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

// The rows of a tensor that a vector of indices names.
template <class T, bool kWraps> struct Lookup {
  const void* indices;
  Index count, stride, rows, rowStride;

  // Nothing is inside where the index is out of range.
  __device__ Index offset(Position place, bool& isInside) const {
    auto word = loadGlobalIf<typename WordOf<sizeof(T)>::Type>(place < count, 1, (const T*)indices + place * stride);
    long long row = bitCast<T>(word);
    row += kWraps && row < 0 ? rows : 0;
    isInside &= (unsigned long long)row < rows;
    return Position(row) * rowStride;
  }

  // The whole grid shares them out, since a later slice may drop some rows.
  __device__ void check() const {
    long long block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * (long long)blockIdx.z);
    long long threads = (long long)gridDim.x * gridDim.y * gridDim.z * kThreads;
#pragma unroll 1
    for (long long place = block * kThreads + threadIdx.x; place < count; place += threads) {
      bool isInside = true;
      offset(place, isInside);
      require(isInside, "index out of bounds");
    }
  }
};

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
