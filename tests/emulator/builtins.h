// What CUDA gives every kernel: vector types, intrinsics, and the functions that C's math library lacks.
#pragma once
#include <limits>

#include "block.h"

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return picked;
}

static int __clz(unsigned x) { return __builtin_clz(x); }
static unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return (uint64_t(high) << 32 | low) >> shift % 32; }

// The hardware clamps to the range. A NaN becomes 0, or the lowest 64-bit pattern.
template <class To> To saturated(double x) {
  using Limits = std::numeric_limits<To>;
  if (x != x) return sizeof(To) == 8 ? To(1ull << 63) : 0;
  return x <= double(Limits::min()) ? Limits::min() : x >= double(Limits::max()) ? Limits::max() : To(x);
}

#define INTRINSICS(T, letter)                                                                    \
  static T __##letter##add_rn(T a, T b) { return a + b; }                                        \
  static T __##letter##sub_rn(T a, T b) { return a - b; }                                        \
  static T __##letter##mul_rn(T a, T b) { return a * b; }                                        \
  static int __##T##2int_rz(T x) { return saturated<int>(x); }                                   \
  static unsigned __##T##2uint_rz(T x) { return saturated<unsigned>(x); }                        \
  static long long __##T##2ll_rz(T x) { return saturated<long long>(x); }                        \
  static unsigned long long __##T##2ull_rz(T x) { return saturated<unsigned long long>(x); }     \
  static T rsqrt(T x) { return 1 / sqrt(x); }                                                    \
  static T erfinv(T y) { return copysign(fabs(y) < 0.5 ? solve(erfl, fabs(y)) : inverseErfc(1 - fabs(y)), y); } \
  static T erfcinv(T y) { return y > 1 ? -inverseErfc(2 - y) : inverseErfc(y); }

// By bisection over the bit patterns of 0 to 30, on which `function` is monotonic.
static double solve(long double (*function)(long double), double y) {
  union { double value; uint64_t bits; } low{0}, high{30}, middle;
  while (high.bits - low.bits > 1) {
    middle.bits = (low.bits + high.bits) / 2;
    ((function(middle.value) < y) == (function(0) < y) && function(0) != y ? low : high) = middle;
  }
  return low.value;
}
static double inverseErfc(double y) { return y > 0 ? solve(erfcl, y) : y == 0 ? INFINITY : NAN; }
INTRINSICS(float, f)
INTRINSICS(double, d)
static float rsqrtf(float x) { return rsqrt(x); }

// A float of E exponent and M mantissa bits, as the hardware converts it. One byte saturates, and e4m3 has no infinity.
template <class Bits, int E, int M> struct Narrow {
  static constexpr int kBias = (1 << (E - 1)) - 1, kNan = (1 << (E + M)) - 1, kTop = E == 4 ? kNan : kNan >> M << M;
  Bits bits;
  Narrow() = default;
  Narrow(double value) {
    int exponent = max(value ? ilogb(value) : -kBias, 1 - kBias);
    double code = isinf(value) ? kTop : nearbyint(ldexp(fabs(value), M - exponent)) + ldexp(exponent + kBias - 1, M);
    bits = value != value ? kNan : int(min(code, kTop - (sizeof(Bits) == 1) + 0.0)) | signbit(value) << (E + M);
  }
  static float decoded(Bits bits) {
    int code = bits & kNan, exponent = max(code >> M, 1);
    float size = code > kTop || code == kNan ? NAN : code == kTop ? INFINITY : ldexp(code - ((exponent - 1) << M), exponent - kBias - M);
    return bits >> (E + M) ? -size : size;
  }
  static unsigned pair(float low, float high) { return Narrow(low).bits | Narrow(high).bits << 8 * sizeof(Bits); }
  explicit operator float() const { return decoded(bits); }
};
using __half = Narrow<uint16_t, 5, 10>;
using __bfloat = Narrow<uint16_t, 8, 7>;
using __e4m3 = Narrow<uint8_t, 4, 3>;
using __e5m2 = Narrow<uint8_t, 5, 2>;
