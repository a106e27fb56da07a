// The part of nvFuser's device runtime that our kernels call.
#pragma once
#include <initializer_list>

#include "copies.h"

template <class T, int N, int = 1> struct Array {
  T items[N];
  T& operator[](long i) { return items[i]; }
  const T& operator[](long i) const { return items[i]; }
  void set(T value) { for (T& item : items) item = value; }
};
template <class T, int N, int A> struct Tensor {
  T* data;
  Array<nvfuser_index_t, N> logical_size;
  Array<nvfuser_index_t, A> alloc_stride;
  T& operator[](nvfuser_index_t i) { return checkGlobal(data + i, sizeof(T)), data[faults ? 0 : i]; }
};
template <class T> struct CpuScalarTensor {
  T data;
  T& operator[](int) { return data; }
};

enum class CacheOp { AllLevels, Streaming, Global };
template <class T, int N> void loadGeneric(T* to, const T* from) {
  for (const void* end : {(const void*)to, (const void*)from})
    if (uintptr_t(end) - uintptr_t(array) < kArenaBytes) checkAligned(end, N * sizeof(T)), checkShared(toSmem(end), N * sizeof(T));
  memcpy(to, from, N * sizeof(T));
}
template <class T, int N, bool, CacheOp> void loadGlobalToLocal(T* to, const T* from) {
  checkAligned(from, N * sizeof(T)), checkGlobal(from, N * sizeof(T));
  if (!faults) memcpy(to, from, N * sizeof(T));
}
template <class T, int N, bool> void loadLocalToGlobal(T* to, const T* from) {
  checkAligned(to, N * sizeof(T)), checkGlobal(to, N * sizeof(T));
  if (!faults) memcpy(to, from, N * sizeof(T));
}

namespace Hopper {
static bool electSync(unsigned) { return threadIdx.x % 32 == 0; }
template <int R> struct CpAsyncBulkTensorTileG2SIndex { const TensorMap* map; Array<int, R> origin; unsigned barrier; };
template <int R> struct CpAsyncBulkTensorTileS2GIndex { const TensorMap* map; Array<int, R> origin; };
template <class Index> Pending pending(Index index, unsigned shared) {
  Pending copy{index.map, {}, nullptr, shared};
  if (sizeof index.origin != index.map->rank * sizeof(int)) faults |= kOutOfBounds;
  memcpy(copy.origin, &index.origin, sizeof index.origin);
  return copy;
}
template <class Index> void cpAsyncBulkTensorTileG2S(Index index, unsigned shared) { loads[load_count++] = pending(index, shared); }
template <class Index> void cpAsyncBulkTensorTileS2G(Index index, unsigned shared) {
  if (fences_at_sync != launch.threads) faults |= kUnfencedStore;
  stores[store_count++] = pending(index, shared);
}
}  // namespace Hopper
static void fenceAsyncProxy() { ++fences; }
static void cpAsyncBulkCommitGroup() {}
template <long> void cpAsyncBulkWaitGroup() { while (store_count) moveBox(stores[--store_count], false); }

// A float of E exponent and M mantissa bits. Those of one byte saturate, and e4m3 has no infinity.
template <class Bits, int E, int M> struct Narrow {
  static constexpr int kBias = (1 << (E - 1)) - 1, kNan = (1 << (E + M)) - 1, kTop = E == 4 ? kNan : kNan >> M << M;
  Bits bits;
  Narrow() = default;
  Narrow(double value) {
    int exponent = max(value ? ilogb(value) : -kBias, 1 - kBias);
    double code = isinf(value) ? kTop : nearbyint(ldexp(fabs(value), M - exponent)) + ldexp(exponent + kBias - 1, M);
    bits = value != value ? kNan : int(min(code, kTop - (sizeof(Bits) == 1) + 0.0)) | signbit(value) << (E + M);
  }
  explicit operator float() const {
    int code = bits & kNan, exponent = max(code >> M, 1);
    float size = code > kTop || code == kNan ? NAN : code == kTop ? INFINITY : ldexp(code - ((exponent - 1) << M), exponent - kBias - M);
    return bits >> (E + M) ? -size : size;
  }
};
#define CAST(from, to, From, To) static To __##from##2##to(From x) { return To(double(float(x))); }
#define NARROW(name, Bits, E, M)                                    \
  using __##name = Narrow<Bits, E, M>;                              \
  static __##name __float2##name(float x) { return x; }             \
  static __##name __double2##name(double x) { return x; }           \
  static __##name __int2##name(long x) { return double(float(x)); } \
  CAST(bool, name, bool, __##name) CAST(name, float, __##name, float) CAST(name, double, __##name, double) \
  CAST(name, int, __##name, long) CAST(name, int32, __##name, int) CAST(name, bool, __##name, bool)
NARROW(half, uint16_t, 5, 10) NARROW(bfloat, uint16_t, 8, 7) NARROW(e4m3, uint8_t, 4, 3) NARROW(e5m2, uint8_t, 5, 2)
#define PACKED(name) \
  template <int N> void pack_##name(__##name* to, const float* from) { for (int i = 0; i < N; ++i) to[i] = from[i]; }
PACKED(e4m3) PACKED(e5m2)
CAST(half, bfloat, __half, __bfloat) CAST(bfloat, half, __bfloat, __half)
CAST(half, e4m3, __half, __e4m3) CAST(bfloat, e4m3, __bfloat, __e4m3) CAST(half, e5m2, __half, __e5m2) CAST(bfloat, e5m2, __bfloat, __e5m2)
CAST(e4m3, half, __e4m3, __half) CAST(e4m3, bfloat, __e4m3, __bfloat) CAST(e5m2, half, __e5m2, __half) CAST(e5m2, bfloat, __e5m2, __bfloat)

namespace std {
template <class T> struct complex {
  T real, imaginary;
  complex(T real = 0, T imaginary = 0) : real(real), imaginary(imaginary) {}
};
}  // namespace std

#define POS_INFINITY INFINITY
#define NEG_INFINITY -INFINITY
static long ceilDiv(long a, long b) { return (a + b - 1) / b; }
#define CONVERT(name, To) template <class From> To __to_##name(From x) { return To(x); }
CONVERT(bool, bool) CONVERT(int32, int) CONVERT(int64, long) CONVERT(float, float) CONVERT(double, double)
template <class A, class B> auto min(A a, B b) { return min<decltype(a + b)>(a, b); }
template <class A, class B> auto max(A a, B b) { return max<decltype(a + b)>(a, b); }
template <class A, class B> auto where(bool condition, A a, B b) { return condition ? a : b; }
template <class T> T relu(T x) { return x <= 0 ? 0 : x; }
template <class T> T reciprocal(T x) { return 1 / x; }
template <class T> T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> T silu(T x) { return x * sigmoid(x); }
template <class T> T clamp(T x, double low, double high) { return min(max(x, T(low)), T(high)); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float lerp(float a, float b, float weight) { return a + weight * (b - a); }
