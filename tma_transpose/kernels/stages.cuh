// The stages of ir/stages.py, for an input whose moves come to more than strides. runtime/arguments.py packs them.
#pragma once
#include <vectors.cuh>

struct Digit {
  Index size, weight, stride;
  Index inverse, shift;  // with 32-bit indices, a product and a shift divide by the weight
};

// A position before the origin wraps round, and so has a digit past its size.
template <int kDigits, bool kIsPartial> struct Stage {
  Index origin, start;
  Digit digits[kDigits];

  __device__ Position follow(Position position, bool& isInside) const {
    Position rest = position - origin, next = start;
    FOR_RANGE(place, 0, kDigits) {
      const Digit& digit = digits[place];
      Position value = rest;
      if (place < kDigits - 1) {
        if constexpr (sizeof(Index) == 4) value = __umulhi(rest, digit.inverse) >> digit.shift;
        else value = rest / digit.weight;
        rest -= value * digit.weight;
      }
      if (kIsPartial) isInside &= value < Position(digit.size);
      next += value * digit.stride;
    }
    return next;
  }
};

template <class First, class Rest> struct Then {
  First first;
  Rest rest;

  __device__ Position follow(Position position, bool& isInside) const {
    return rest.follow(first.follow(position, isInside), isInside);
  }
};

struct NoStages {};
