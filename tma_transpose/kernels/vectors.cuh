// What one access of a thread moves. Small elements stay in whole registers, and are taken out where they are used.
#pragma once
#include <dtypes.cuh>

// These loops unroll, so that every index into a thread's arrays is a literal, and the arrays are registers.
#define FOR_RANGE(i, begin, end) _Pragma("unroll") for (int i = (begin); i < (end); ++i)

template <int kBytes> struct WordOf;
template <> struct WordOf<1> { using Type = unsigned char; };
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<8> { using Type = uint2; };
template <> struct WordOf<16> { using Type = uint4; };

template <class T, int kCount> struct Vector {
  using Bits = typename WordOf<sizeof(T)>::Type;
  using Word = typename WordOf<kCount * sizeof(T)>::Type;
  static constexpr int kRegisters = (sizeof(Word) + 3) / 4, kPerRegister = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  unsigned registers[kRegisters];

  __device__ static Vector of(Word word) {
    if constexpr (sizeof(Word) < 4) return {word};
    else return bitCast<Vector>(word);
  }

  __device__ Word word() const {
    if constexpr (sizeof(Word) < 4) return registers[0];
    else return bitCast<Word>(*this);
  }

  __device__ auto operator[](int index) const {
    if constexpr (kIsSame<T, E4M3> && kCount > 1) {
      unsigned word = registers[index / 4];
      return PairedE4M3{{Bits(word >> index % 4 * 8)}, halfOf(word, index / 2 % 2), index % 2 == 1};
    } else if constexpr (kIsNarrow<T> && sizeof(T) == 2) {
      return T{halfOf(registers[index / 2], index % 2)};
    } else if constexpr (sizeof(T) < 4) {
      return bitCast<T>(Bits(registers[index / kPerRegister] >> (index % kPerRegister * 8 * sizeof(T))));
    } else {
      T item;
      memcpy(&item, registers + index * sizeof(T) / 4, sizeof(T));
      return item;
    }
  }

  // Every kStep-th element from kFirst. Taken singly from a load with a predicate, each would cost two instructions.
  template <int kStep, int kFirst> __device__ auto thinned() const {
    if constexpr (kStep == 1) {
      return *this;
    } else {
      constexpr unsigned picks = (sizeof(T) == 1 ? 0x6420 : 0x5410) + kFirst % 2 * sizeof(T) * 0x1111;
      Vector<T, kCount / 2> half;
      FOR_RANGE(i, 0, half.kRegisters) {
        unsigned low = registers[2 * i], high = registers[(2 * i + 1) % kRegisters];
        half.registers[i] = sizeof(T) < 4 ? __byte_perm(low, high, picks) : kFirst % 2 ? high : low;
      }
      return half.template thinned<kStep / 2, kFirst / 2>();
    }
  }

  // Converts and packs. One instruction rounds two floats and joins them.
  template <class Value> __device__ static Vector packing(const Value* values) {
    Vector vector;
    if constexpr (kCount == 1) {
      vector = of(bitCast<Word>(convert<T>(values[0])));
    } else if constexpr (sizeof(T) >= 4) {
      FOR_RANGE(i, 0, kCount) {
        T item = convert<T>(values[i]);
        memcpy(vector.registers + i * sizeof(T) / 4, &item, sizeof(T));
      }
    } else if constexpr (sizeof(T) == 1 && !(kIsNarrow<T> && kIsSame<Value, float>)) {
      // In this form the compiler sees that bytes which stay in their places need no work.
      vector = {};
      FOR_RANGE(i, 0, kCount) vector.registers[i / 4] |= unsigned(bitCast<Bits>(convert<T>(values[i]))) << i % 4 * 8;
    } else {
      FOR_RANGE(i, 0, kRegisters) {
        const Value* own = values + i * kPerRegister;
        vector.registers[i] = pair(own);
        if constexpr (sizeof(T) == 1 && kCount > 2) vector.registers[i] = joined(pair(own), pair(own + 2));
      }
    }
    return vector;
  }

  template <class Value> __device__ static unsigned pair(const Value* values) {
    if constexpr (kIsNarrow<T> && kIsSame<Value, float>) {
      return T::pair(values[0], values[1]);
    } else {
      unsigned low = bitCast<Bits>(convert<T>(values[0])), high = bitCast<Bits>(convert<T>(values[1]));
      return low | high << 16;
    }
  }
};
