// The complex functions that ir/operations.py names.
#pragma once
#include <arithmetic.cuh>

#define COMPLEX(Result) template <class T> __device__ inline Result
#define Z Complex<T>

COMPLEX(Z) complexOf(T re, T im) { return {re, im}; }
COMPLEX(bool) operator==(Z a, Z b) { return a.re == b.re && a.im == b.im; }
COMPLEX(bool) isfinite(Z z) { return isfinite(z.re) && isfinite(z.im); }
COMPLEX(bool) isinf(Z z) { return isinf(z.re) || isinf(z.im); }
COMPLEX(T) magnitude(Z z) { return hypot(z.re, z.im); }
COMPLEX(Z) direction(Z z) { return z == Z{} ? Z{} : Z{z.re / magnitude(z), z.im / magnitude(z)}; }
COMPLEX(Z) negated(Z z) { return {-z.re, -z.im}; }
COMPLEX(Z) onePlus(Z z) { return {1 + z.re, z.im}; }
COMPLEX(Z) plus(Z a, Z b) { return {plus(a.re, b.re), plus(a.im, b.im)}; }
COMPLEX(Z) minus(Z a, Z b) { return {minus(a.re, b.re), minus(a.im, b.im)}; }
COMPLEX(Z) times(Z a, Z b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
COMPLEX(Z) scaled(Z z, double factor) { return {z.re * T(factor), z.im * T(factor)}; }
COMPLEX(Z) timesI(Z z) { return {-z.im, z.re}; }
COMPLEX(Z) overI(Z z) { return {z.im, -z.re}; }

// Smith's method: the divisor's parts are never squared, which could overflow.
COMPLEX(Z) quotient(Z a, Z b) {
  if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.im)};
  if (fabs(b.re) < fabs(b.im)) a = overI(a), b = overI(b);
  T ratio = b.im / b.re, scale = 1 / (b.re + b.im * ratio);
  return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
}

COMPLEX(Z) inverse(Z z) {
  bool isFar = isinf(z) && z == z && !(isinf(z.re) && isinf(z.im));
  return isFar ? Z{} : quotient(Z{1, 0}, z);
}

COMPLEX(Z) between(Z a, Z b, Z weight) {
  if (magnitude(weight) < T(0.5)) return plus(a, times(weight, minus(b, a)));
  return minus(b, times(minus(b, a), onePlus(negated(weight))));
}

COMPLEX(Z) madeFinite(Z z, Z nan, Z highest, Z lowest) {
  return {madeFinite(z.re, nan.re, highest.re, lowest.re), madeFinite(z.im, nan.re, highest.re, lowest.re)};
}

// A product in which a zero stays one, even beside an infinity or a NaN.
COMPLEX(T) keepingZero(T small, T large) { return small == 0 ? small * (large < 0 ? -1 : 1) : small * large; }

// The factor that brings a number far from both ends of the range, where its parts lose no bits. It is a square.
COMPLEX(T) towardsOne(Z z) {
  T size = fmax(fabs(z.re), fabs(z.im));
  return size > T(0x1p60) ? T(0x1p-60) : size < T(0x1p-60) ? T(0x1p60) : T(1);
}

COMPLEX(Z) sqrt(Z z) {
  if (isinf(z.im) || (z.re == 0 && z.im == 0)) return {fabs(z.im), z.im};
  T factor = towardsOne(z), major = sqrt((fabs(z.re) * factor + magnitude(scaled(z, factor))) / 2) / sqrt(factor);
  T minor = fabs(z.im) / (2 * major);
  return z.re < 0 ? Z{minor, copysign(major, z.im)} : Z{major, copysign(minor, z.im)};
}

COMPLEX(Z) rsqrt(Z z) { return inverse(sqrt(z)); }

// In two halves, since exp(re) alone may overflow where its product with the cosine and the factor does not.
COMPLEX(Z) exp(Z z, T factor = 1) {
  T half = exp(z.re / 2);
  if (isinf(z.re) && !isfinite(z.im)) return z.re < 0 ? Z{} : Z{z.re, z.im - z.im};
  return {half * factor * cos(z.im) * half, keepingZero(keepingZero(sin(z.im), half * factor), half)};
}

COMPLEX(Z) exp2(Z z) { return exp(scaled(z, 0.6931471805599453)); }

COMPLEX(Z) logistic(Z z) {
  Z divisor = onePlus(exp(negated(z)));
  return isinf(divisor) ? Z{} : inverse(divisor);
}

COMPLEX(Z) expm1(Z z) {
  T sine = sin(z.im / 2);
  return {expm1(z.re) * cos(z.im) - 2 * sine * sine, exp(z.re) * sin(z.im)};
}

COMPLEX(Z) log(Z z) {
  T factor = towardsOne(z);
  return {log(magnitude(scaled(z, factor))) - log(factor), atan2(z.im, z.re)};
}

COMPLEX(Z) log2(Z z) { return scaled(log(z), 1.4426950408889634); }
COMPLEX(Z) log10(Z z) { return scaled(log(z), 0.4342944819032518); }

COMPLEX(Z) log1p(Z z) {
  if (!(magnitude(z) < T(0.5))) return log(onePlus(z));
  return {log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)};
}

COMPLEX(Z) power(Z base, Z exponent) {
  if (exponent == Z{}) return {1, 0};
  return exp(times(log(base), exponent));
}

// Past 20, sinh and cosh equal half of exp, which `exp` carries further before it overflows.
COMPLEX(Z) cosh(Z z) {
  if (fabs(z.re) > 20) return exp(z.re < 0 ? negated(z) : z, T(0.5));
  return {cosh(z.re) * cos(z.im), z.re == 0 ? keepingZero(z.re, sin(z.im)) : keepingZero(sin(z.im), sinh(z.re))};
}

COMPLEX(Z) sinh(Z z) {
  if (fabs(z.re) > 20) return z.re < 0 ? negated(cosh(z)) : cosh(z);
  return {keepingZero(sinh(z.re), cos(z.im)), keepingZero(sin(z.im), cosh(z.re))};
}

// Kahan's forms, here and in the inverse functions, keep both parts accurate beside the branch cuts.
COMPLEX(Z) tanh(Z z) {
  if (fabs(z.re) > 20) {
    T decay = exp(-fabs(z.re));
    if (!isfinite(z.im) && isfinite(z.re)) return {z.im - z.im, z.im - z.im};
    return {copysign(T(1), z.re), isfinite(z.im) ? 4 * sin(z.im) * cos(z.im) * decay * decay : T(0)};
  }
  T tangent = tan(z.im), secantSquared = 1 + tangent * tangent, sine = sinh(z.re);
  T scale = 1 / (1 + secantSquared * sine * sine);
  return {secantSquared * cosh(z.re) * sine * scale, keepingZero(tangent, scale)};
}

COMPLEX(Z) cos(Z z) { return cosh(timesI(z)); }
COMPLEX(Z) sin(Z z) { return overI(sinh(timesI(z))); }
COMPLEX(Z) tan(Z z) { return overI(tanh(timesI(z))); }

// So far out, 1 is nothing beside z, and the products below could overflow.
COMPLEX(bool) isHuge(Z z) { return magnitude(z) > T(0x1p27); }

COMPLEX(Z) asin(Z z) {
  if (isHuge(z)) return {atan2(z.re, fabs(z.im)), copysign(log(z).re + T(0.6931471805599453), z.im)};
  Z below = sqrt(onePlus(negated(z))), above = sqrt(onePlus(z));
  return {atan2(z.re, below.re * above.re - below.im * above.im), asinh(below.re * above.im - below.im * above.re)};
}

COMPLEX(Z) acos(Z z) {
  T angle = isHuge(z) ? atan2(fabs(z.im), z.re) : 2 * atan2(sqrt(onePlus(negated(z))).re, sqrt(onePlus(z)).re);
  return {angle, -asin(z).im};
}

COMPLEX(Z) acosh(Z z) {
  Z turned = acos(z);
  return {fabs(turned.im), copysign(turned.re, z.im)};
}

COMPLEX(Z) atanh(Z z) {
  if (isHuge(z)) return plus(inverse(z), Z{0, copysign(T(1.5707963267948966), z.im)});
  return scaled(minus(log1p(z), log1p(negated(z))), 0.5);
}

COMPLEX(Z) asinh(Z z) { return overI(asin(timesI(z))); }
COMPLEX(Z) atan(Z z) { return overI(atanh(timesI(z))); }

#undef Z
#undef COMPLEX
