// The real and integer functions that ir/operations.py names. A template serves the integers, and overloads the floats.
#pragma once
#include <dtypes.cuh>

// Integers wrap. Signed ones may not in C++, and the compiler would fold `x + y < x` away.
template <class T> __device__ inline auto wrapping(T x) {
  if constexpr (sizeof(T) == 8) return (unsigned long long)x;
  else return unsigned(x);
}

template <class T> __device__ inline T plus(T a, T b) { return wrapping(a) + wrapping(b); }
template <class T> __device__ inline T minus(T a, T b) { return wrapping(a) - wrapping(b); }
template <class T> __device__ inline T times(T a, T b) { return wrapping(a) * wrapping(b); }
template <class T> __device__ inline T negated(T x) { return minus(T(0), x); }
template <class T> __device__ inline T magnitude(T x) { return x < 0 ? negated(x) : x; }
template <class T> __device__ inline T larger(T a, T b) { return a > b ? a : b; }
template <class T> __device__ inline T smaller(T a, T b) { return a < b ? a : b; }

// Eager leaves a division by zero undefined. A partial tile divides its padding, so it must not trap.
template <class T> __device__ inline bool isMinusOne(T x) { return x < 0 && x == T(-1); }
template <class T> __device__ inline T quotient(T a, T b) {
  return b == 0 ? T(-1) : isMinusOne(b) ? negated(a) : a / b;
}
template <class T> __device__ inline T modulo(T a, T b) { return b == 0 ? T(-1) : isMinusOne(b) ? T(0) : a % b; }

template <class T> __device__ inline T power(T base, T exponent) {
  if (exponent < 0) return base == 1 || isMinusOne(base) ? (exponent & 1 ? base : T(1)) : T(0);
  T product = 1;
  for (; exponent; exponent /= 2, base = times(base, base)) product = exponent & 1 ? times(product, base) : product;
  return product;
}

template <class T> __device__ inline T commonDivisor(T a, T b) {
  for (a = magnitude(a), b = magnitude(b); a != 0;) {
    T rest = modulo(b, a);
    b = a, a = rest;
  }
  return b;
}

// A count that is negative, or as large as the type, shifts every bit out.
template <class T> __device__ inline T shiftedLeft(T x, T count) {
  return wrapping(count) < 8 * sizeof(T) ? T(wrapping(x) << count) : T(0);
}

template <class T> __device__ inline T shiftedRight(T x, T count) {
  return wrapping(count) < 8 * sizeof(T) ? T(x >> count) : x < 0 ? T(-1) : T(0);
}

// Eager rounds a product before the next operation adds to it. The _rn forms keep the compiler from fusing the two.
#define FLOAT_ARITHMETIC(T, letter)                                               \
  __device__ inline T plus(T a, T b) { return __##letter##add_rn(a, b); }         \
  __device__ inline T minus(T a, T b) { return __##letter##sub_rn(a, b); }        \
  __device__ inline T times(T a, T b) { return __##letter##mul_rn(a, b); }        \
  __device__ inline T negated(T x) { return -x; }                                 \
  __device__ inline T magnitude(T x) { return fabs(x); }                          \
  __device__ inline T onePlus(T x) { return 1 + x; }                              \
  __device__ inline T inverse(T x) { return 1 / x; }                              \
  __device__ inline T quotient(T a, T b) { return a / b; }                        \
  __device__ inline T modulo(T a, T b) { return fmod(a, b); }                     \
  __device__ inline T power(T base, T exponent) { return pow(base, exponent); }
FLOAT_ARITHMETIC(float, f)
FLOAT_ARITHMETIC(double, d)

__device__ inline float larger(float a, float b) { return maxOrNan(a, b); }
__device__ inline float smaller(float a, float b) { return minOrNan(a, b); }
__device__ inline double larger(double a, double b) { return a != a ? a : b != b ? b : fmax(a, b); }
__device__ inline double smaller(double a, double b) { return a != a ? a : b != b ? b : fmin(a, b); }

#define HALF_ARITHMETIC(T)                                                            \
  __device__ inline T plus(T a, T b) { return {sumOf##T(a.bits, b.bits)}; }           \
  __device__ inline T minus(T a, T b) { return {differenceOf##T(a.bits, b.bits)}; }   \
  __device__ inline T times(T a, T b) { return {productOf##T(a.bits, b.bits)}; }      \
  __device__ inline T larger(T a, T b) { return {maxOf##T(a.bits, b.bits)}; }         \
  __device__ inline T smaller(T a, T b) { return {minOf##T(a.bits, b.bits)}; }        \
  __device__ inline T negated(T x) { return {negativeOf##T(x.bits)}; }
HALF_ARITHMETIC(Half)
HALF_ARITHMETIC(BFloat)

// The upper of a pair is a float as it stands.
__device__ inline float roundedToBFloat(float x) { return bitCast<float>(pairOfBFloats(0.f, x)); }

// Whether a division that left this rest was rounded up.
template <class T> __device__ inline bool overshoots(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

template <class T> __device__ inline T floorModulo(T a, T b) {
  T rest = modulo(a, b);
  return overshoots(rest, b) ? plus(rest, b) : rest;
}

// The floor of a / b, but for the error of a division that should come out even.
template <bool kByInverse, class T> __device__ inline T nearlyWhole(T a, T b) {
  T rest = modulo(a, b);
  T nearly = (kByInverse && !isinf(1 / b) ? (a - rest) * (1 / b) : (a - rest) / b) - overshoots(rest, b);
  return b == 0 ? a / b : nearly == 0 ? copysign(T(0), a / b) : nearly;
}

// floor(a / b) would be one too high where the quotient rounds up to a whole number, as in 1 // 0.1.
template <class T> __device__ inline T floorQuotient(T a, T b) {
  if constexpr (kIsFloat<T>) {
    T nearly = nearlyWhole<false>(a, b), whole = floor(nearly);
    return nearly - whole > T(0.5) ? whole + 1 : whole;
  } else {
    return minus(quotient(a, b), T(overshoots(modulo(a, b), b)));
  }
}

// It starts from the nearer end, so that weights of 0 and 1 give the ends exactly.
template <class T> __device__ inline T between(T a, T b, T weight) {
  return fabs(weight) < T(0.5) ? fma(weight, b - a, a) : fma(a - b, 1 - weight, b);
}

template <class T> __device__ inline T madeFinite(T x, T nan, T highest, T lowest) {
  return x != x ? nan : !isinf(x) ? x : x > 0 ? highest : lowest;
}

// The steps of 1 / (1 + exp(-x)) without its branch, which would keep elements from overlapping. A quarter of the sum
// has a normal reciprocal. Where it is infinite, the error is NaN, and the maximum drops that.
__device__ inline float logistic(float x) {
  float quarter = fmaf(expf(-x), 0.25f, 0.25f), rough = roughInverse(quarter);
  return times(fmaf(rough, fmaxf(fmaf(-quarter, rough, 1.f), -1.f), rough), 0.25f);
}

__device__ inline double logistic(double x) { return 1 / (1 + exp(-x)); }

// Good to 2^-16. On Hopper it rounds as eager's silu does, for every bfloat16, in a third of the instructions.
// The quarters keep the reciprocal normal until the exponential overflows, where eager gives a zero too.
__device__ inline float bfloatSilu(float x) {
  return times(times(x, 0.25f), roughInverse(fmaf(roughExp2(times(x, -1.4426950408889634f)), 0.25f, 0.25f)));
}

// For a result of 16 bits, in half the instructions. The polynomial is a minimax fit to log2(erfc(t / sqrt 2)), which
// leaves erf within 2e-6. Past 5.7, erf is 1 in a float. Adding 1 last gives eager's zeros and NaN.
__device__ inline float halfGelu(float x) {
  float t = fminf(fabsf(x), 5.7f), slope = fmaf(3.4408309e-05f, t, -0.00077543809f);
  slope = fmaf(fmaf(fmaf(fmaf(slope, t, 0.0080770645f), t, -0.053355493f), t, -0.45886344f), t, -1.1511519f);
  return times(times(x, 0.5f), plus(copysignf(minus(1.0f, roughExp2(times(slope, t))), x), 1.0f));
}
