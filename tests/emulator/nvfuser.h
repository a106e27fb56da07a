// The part of nvFuser's device runtime that moves data. Its scalar functions are the real ones: see __init__.py.
#pragma once
#include <initializer_list>

#include "builtins.h"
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
template <class Index> void cpAsyncBulkTensorTileG2S(Index index, unsigned shared) {
  issueLoad(index.map, &index.origin, sizeof index.origin / sizeof(int), shared);
}
template <class Index> void cpAsyncBulkTensorTileS2G(Index index, unsigned shared) {
  issueStore(index.map, &index.origin, sizeof index.origin / sizeof(int), shared);
}
}  // namespace Hopper
static void fenceAsyncProxy() { ++fences; }
static void cpAsyncBulkCommitGroup() {}
template <long> void cpAsyncBulkWaitGroup() { finishStores(); }

struct __e8m0 { uint8_t bits; __e8m0(int bits = 0) : bits(bits) {} };  // it is only moved
#define CAST(from, to, From, To) static To __##from##2##to(From x) { return To(double(float(x))); }
#define NARROW(name)                                                \
  static __##name __float2##name(float x) { return x; }             \
  static __##name __double2##name(double x) { return x; }           \
  static __##name __int2##name(long x) { return double(float(x)); } \
  CAST(bool, name, bool, __##name) CAST(name, float, __##name, float) CAST(name, double, __##name, double) \
  CAST(name, int, __##name, long) CAST(name, int32, __##name, int) CAST(name, bool, __##name, bool)
NARROW(half) NARROW(bfloat) NARROW(e4m3) NARROW(e5m2)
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
#define CONVERT(name, To) template <class From> To __to_##name(From x) { return To(x); }
CONVERT(bool, bool) CONVERT(int32, int) CONVERT(int64, long) CONVERT(float, float) CONVERT(double, double)
template <class A, class B> auto where(bool condition, A a, B b) { return condition ? a : b; }
