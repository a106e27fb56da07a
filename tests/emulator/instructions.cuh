// Stands in for kernels/instructions.cuh, and for nothing else of the product.
#pragma once
#include "builtins.h"
#include "copies.h"

static unsigned sharedAddress(const void* pointer) { return toSmem(pointer); }
static const char* sharedPointer(unsigned address) { return array + address; }
static unsigned opaque(unsigned value) { return value; }
static bool isElected() { return threadIdx.x == 0; }
static void addIfSet(unsigned& sum, int addend, unsigned mask, unsigned bit) { sum += mask & bit ? addend : 0; }

static bool isSound(const void* pointer, long bytes, bool is_shared) {
  checkAligned(pointer, bytes);
  is_shared ? checkShared(toSmem(pointer), bytes) : checkGlobal(pointer, bytes);
  return !faults;
}
template <class Word> Word loadShared(const char* from) { return isSound(from, sizeof(Word), true) ? *(Word*)from : Word{}; }
template <class Word> Word loadGlobal(const void* from) { return isSound(from, sizeof(Word), false) ? *(Word*)from : Word{}; }
template <class Word> void storeShared(char* to, Word word) { if (isSound(to, sizeof word, true)) *(Word*)to = word; }
template <class Word> void storeGlobal(void* to, Word word) { if (isSound(to, sizeof word, false)) *(Word*)to = word; }

template <class Word> Word loadGlobalIf(unsigned mask, unsigned bit, const void* from) { return mask & bit ? loadGlobal<Word>(from) : Word{}; }
template <class Word> void storeSharedIf(unsigned mask, unsigned bit, unsigned to, Word word) { if (mask & bit) storeShared(array + to, word); }
template <class Word> void storeGlobalIf(bool wanted, void* to, Word word) { if (wanted) storeGlobal(to, word); }
static void fetchIntoL2(const void* from) { isSound(from, 1, false); }
static void raiseGlobal(void* cell, int bits) { if (isSound(cell, 4, false)) *(int*)cell = max(*(int*)cell, bits); }
static void require(bool holds, const char*) { faults |= holds ? 0 : kFailedAssert; }
#define __builtin_assume(holds) require(holds, "")

static void endLoads() {}
static void initBarrier(char* barrier, unsigned count) { mbarrier::init(toSmem(barrier), count); }
static void arriveAt(char*) { mbarrier::arriveExpectTX(0, 0); }
static void arriveExpecting(char*, unsigned bytes) { mbarrier::arriveExpectTX(0, bytes); }
static void waitAt(char*) { mbarrier::waitParity(0, 0); }

template <bool> void copyVector(char* to, const char* from) { loads[load_count++] = {nullptr, {}, from, toSmem(to), 16, threadIdx.x}; }
static void waitForVectors() {
  while (load_count && loads[load_count - 1].thread == threadIdx.x) land(loads[--load_count]);
}
static void copyBulk(char* to, const char* from, unsigned bytes, char*) {
  loads[load_count++] = {nullptr, {}, from, toSmem(to), bytes, ~0u}, bytes_left += bytes;
}
template <int kAxes> void loadBox(char* box, const TensorMap* map, const int* at, char*) { issueLoad(map, at, kAxes, toSmem(box)); }
template <int kAxes> void storeBox(const char* box, const TensorMap* map, const int* at) { issueStore(map, at, kAxes, toSmem(box)); }
static void fenceForBoxes() { ++fences; }
static void waitUntilBoxesAreRead() { finishStores(); }

static float maxOrNan(float a, float b) { return a != a || b != b ? NAN : a > b || (a == b && signbit(b)) ? a : b; }
static float minOrNan(float a, float b) { return -maxOrNan(-a, -b); }
static unsigned joined(unsigned short low, unsigned short high) { return low | unsigned(high) << 16; }
static unsigned short halfOf(unsigned word, bool isHigh) { return word >> 16 * isHigh; }
static unsigned maxOfPairs(unsigned a, unsigned b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
static float roughExp2(float x) { return exp2f(x); }
static float roughInverse(float x) { return 1 / x; }
static float roughQuotient(float a, float b) { return a / b; }
static float floatOfHalf(unsigned short bits) { return __half::decoded(bits); }
static float floatOfBFloat(unsigned short bits) { union { unsigned word; float value; } both{unsigned(bits) << 16}; return both.value; }
static unsigned halvesOfE4M3s(unsigned short pair) { return __half::pair(__e4m3::decoded(pair), __e4m3::decoded(pair >> 8)); }
static unsigned pairOfHalves(float low, float high) { return __half::pair(low, high); }
static unsigned pairOfBFloats(float low, float high) { return __bfloat::pair(low, high); }
static unsigned short pairOfE4M3s(float low, float high) { return __e4m3::pair(low, high); }
static unsigned short pairOfE5M2s(float low, float high) { return __e5m2::pair(low, high); }
#define OF_HALVES(T, Format)                                                                                        \
  static unsigned short sumOf##T(int a, int b) { return Format::pair(Format::decoded(a) + Format::decoded(b), 0); }        \
  static unsigned short differenceOf##T(int a, int b) { return Format::pair(Format::decoded(a) - Format::decoded(b), 0); } \
  static unsigned short productOf##T(int a, int b) { return Format::pair(Format::decoded(a) * Format::decoded(b), 0); }    \
  static unsigned short maxOf##T(int a, int b) { return Format::pair(maxOrNan(Format::decoded(a), Format::decoded(b)), 0); } \
  static unsigned short minOf##T(int a, int b) { return Format::pair(minOrNan(Format::decoded(a), Format::decoded(b)), 0); } \
  static unsigned short negativeOf##T(int x) { return x ^ 0x8000; }
OF_HALVES(Half, __half)
OF_HALVES(BFloat, __bfloat)
