// The arithmetic of docs/quantize.md, from a block's amax to its scale.
#pragma once
#include <arithmetic.cuh>

struct Scale {
  float stored;  // what a GEMM multiplies the data by
  float factor;  // what x is multiplied by
};

template <int kLargest, bool kIsPowerOfTwo> __device__ inline Scale scaleOf(float amax, float floor) {
  float size = maxOrNan(amax, floor);
  if constexpr (kIsPowerOfTwo) {
    float least = times(size, 1.f / kLargest);
    unsigned bits = bitCast<unsigned>(least);
    if (bits >= 0x7f800000) return {least, least == least ? 0 : least};
    unsigned exponent = bits <= 1 << 22 ? 0 : (bits + 0x7fffff) >> 23;
    return {E8M0{(unsigned char)exponent}.widened(), bitCast<float>((254 - exponent) << 23)};
  } else {
    float factor = minOrNan(kLargest / size, 0x1.fffffep127f);
    return {1 / factor, factor};
  }
}

// An e8m0 is a float's exponent alone, which is 255 for an infinity too.
template <class Stored> __device__ inline Stored asStored(float scale) {
  if constexpr (kIsSame<Stored, float>) return scale;
  else return {(unsigned char)(bitCast<unsigned>(scale) >> 23)};
}
