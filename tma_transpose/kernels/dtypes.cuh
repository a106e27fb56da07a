// The types of ir/dtypes.py, and `convert`, which casts between any two as eager PyTorch does, but saturates to fp8.
#pragma once
#include <instructions.cuh>

template <class A, class B> constexpr bool kIsSame = false;
template <class A> constexpr bool kIsSame<A, A> = true;

template <class To, class From> __device__ inline To bitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A narrow float converts to a float, and `pair` rounds two floats to it.
struct Half {
  unsigned short bits;
  __device__ float widened() const { return floatOfHalf(bits); }
  __device__ static unsigned pair(float low, float high) { return pairOfHalves(low, high); }
};

struct BFloat {
  unsigned short bits;
  __device__ float widened() const { return floatOfBFloat(bits); }
  __device__ static unsigned pair(float low, float high) { return pairOfBFloats(low, high); }
};

struct E4M3 {
  unsigned char bits;
  __device__ float widened() const { return floatOfHalf(halvesOfE4M3s(bits)); }
  __device__ static unsigned pair(float low, float high) { return pairOfE4M3s(low, high); }
};

// One that came with its neighbour. A single instruction widens both.
struct PairedE4M3 : E4M3 {
  unsigned short both;
  bool isHigh;
  __device__ float widened() const { return floatOfHalf(halfOf(halvesOfE4M3s(both), isHigh)); }
};

struct E5M2 {
  unsigned char bits;
  __device__ float widened() const { return floatOfHalf(bits << 8); }
  __device__ static unsigned pair(float low, float high) { return pairOfE5M2s(low, high); }
};

// A power of two, with no sign and no zero. Blackwell's instruction for it rounds up, and eager to the nearest.
struct E8M0 {
  unsigned char bits;
  __device__ float widened() const { return bitCast<float>(unsigned(bits) << 23 | (bits == 0 || bits == 255) << 22); }
  __device__ static unsigned rounded(float x) {
    unsigned size = bitCast<unsigned>(x) & 0x7fffffff;
    return size >= 0x7f800000 ? 255 : size < 3 << 21 ? 0 : (size + (1 << 22)) >> 23;
  }
  __device__ static unsigned pair(float low, float high) { return rounded(low) | rounded(high) << 8; }
};

// The fp8 types with no infinity and no negative zero, whose pattern is their NaN.
template <int kMantissa> struct Fnuz {
  static constexpr int kBias = 1 << (6 - kMantissa), kNan = 0x80;
  unsigned char bits;
  __device__ float widened() const {
    int code = bits & 0x7f, exponent = max(code >> kMantissa, 1);
    float size = ldexpf(code - ((exponent - 1) << kMantissa), exponent - kBias - kMantissa);
    return bits == kNan ? bitCast<float>(0x7fc00000) : bits >> 7 ? -size : size;
  }
  __device__ static unsigned rounded(float x) {
    float size = fminf(fabsf(x), 65536.f);
    int exponent = max(int(bitCast<unsigned>(size) >> 23) - 127, 1 - kBias);
    int code = int(rintf(ldexpf(size, kMantissa - exponent))) + ((exponent + kBias - 1) << kMantissa);
    return x != x ? kNan : min(code, 0x7f) | (code && x < 0) << 7;
  }
  __device__ static unsigned pair(float low, float high) { return rounded(low) | rounded(high) << 8; }
};

template <class T, class = float> constexpr bool kIsNarrow = false;
template <class T> constexpr bool kIsNarrow<T, decltype(T().widened())> = true;
template <class T> constexpr bool kIsFloat = kIsSame<T, float> || kIsSame<T, double>;

template <class T> struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};
template <class T> constexpr bool kIsComplex = false;
template <class T> constexpr bool kIsComplex<Complex<T>> = true;

// Towards zero. C++ leaves a value out of range undefined, so this names the instructions that eager's casts become.
template <class To> __device__ inline To truncated(double x) {
  if constexpr (kIsSame<To, unsigned long long>) return __double2ull_rz(x);
  else if constexpr (kIsSame<To, long long> || kIsSame<To, unsigned char>) return __double2ll_rz(x);
  else if constexpr (To(-1) > 0) return __double2uint_rz(x);
  else return __double2int_rz(x);
}

template <class To> __device__ inline To truncated(float x) {
  if constexpr (kIsSame<To, unsigned long long>) return __float2ull_rz(x);
  else if constexpr (kIsSame<To, long long> || kIsSame<To, unsigned char>) return __float2ll_rz(x);
  else if constexpr (To(-1) > 0) return __float2uint_rz(x);
  else return __float2int_rz(x);
}

template <class To, class From> __device__ inline To convert(From x) {
  if constexpr (kIsSame<To, From>) {
    return x;
  } else if constexpr (kIsComplex<To>) {
    using Part = decltype(To::re);
    if constexpr (kIsComplex<From>) return {convert<Part>(x.re), convert<Part>(x.im)};
    else return {convert<Part>(x), Part()};
  } else if constexpr (kIsComplex<From>) {
    if constexpr (kIsSame<To, bool>) return convert<bool>(x.re) || convert<bool>(x.im);
    else return convert<To>(x.re);
  } else if constexpr (kIsNarrow<From>) {
    return convert<To>(x.widened());
  } else if constexpr (kIsNarrow<To>) {
    return {decltype(To::bits)(To::pair(float(x), 0.f))};
  } else if constexpr (kIsFloat<From> && !kIsFloat<To> && !kIsSame<To, bool>) {
    return truncated<To>(x);
  } else {
    return To(x);
  }
}
