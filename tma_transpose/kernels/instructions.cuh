// Every instruction that C++ has no spelling for. The LOAD_ and STORE_ macros add an L2 policy to a copy, or nothing.
#pragma once
using uintptr_t = unsigned long long;

// On sm_120 and sm_121 a load into .shared::cluster becomes a system call. Older assemblers know no other.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define OWN_SHARED ".shared::cta"
#else
#define OWN_SHARED ".shared::cluster"
#endif

struct alignas(64) TensorMap {
  char opaque[128];
};

__device__ inline unsigned sharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ inline const char* sharedPointer(unsigned address) { return (char*)__cvta_shared_to_generic(address); }

// The compiler then holds it in a register, and knows nothing of its range.
__device__ inline unsigned opaque(unsigned value) {
  asm("" : "+r"(value));
  return value;
}

// True in one thread of the block. Unlike a test of the thread's number, it lets TMA take its operands as uniform.
__device__ inline bool isElected() {
  unsigned elected;
  asm volatile("{.reg .pred one; elect.sync _|one, ~0; selp.b32 %0, 1, 0, one;}" : "=r"(elected));
  return elected && threadIdx.x < 32;
}

// The assembler makes this a predicate, and tests seven bits of a mask at once. C++ gives two instructions more.
#define IF_SET(mask, bit) \
  ".reg .pred set; .reg .b32 found; and.b32 found, " mask ", " bit "; setp.ne.u32 set, found, 0; @set "

__device__ inline void addIfSet(unsigned& sum, int addend, unsigned mask, unsigned bit) {
  asm("{" IF_SET("%2", "%3") "add.s32 %0, %0, %1;}" : "+r"(sum) : "r"(addend), "r"(mask), "r"(bit));
}

// Plain accesses

template <class Word> __device__ inline Word loadShared(const char* from) { return *(const Word*)from; }
template <class Word> __device__ inline void storeShared(char* to, Word word) { *(Word*)to = word; }
template <class Word> __device__ inline Word loadGlobal(const void* from) { return *(const Word*)from; }
template <class Word> __device__ inline void storeGlobal(void* to, Word word) { *(Word*)to = word; }

// Left to itself, the compiler splits a store whose address it has rounded into four, which halves the speed.
__device__ inline void storeGlobal(void* to, uint4 word) {
  asm volatile("st.global" PLAIN_STORE_HINT ".v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
}

__device__ inline void storeGlobal(void* to, uint2 word) {
  asm volatile("st.global" PLAIN_STORE_HINT ".v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(word.x), "r"(word.y) : "memory");
}

// Zeros unless that bit of the mask is set. From C++, the assembler would fetch the address's parameters for each load.
template <class Word> __device__ inline Word loadGlobalIf(unsigned mask, unsigned bit, const void* from) {
#define LOAD_IF(type, to) "{" IF_SET("%5", "%6") "ld.global." type " " to ", [%4];}"
#define WORDS : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "l"(from), "r"(mask), "r"(bit)
  unsigned words[4] = {};
  if constexpr (sizeof(Word) == 1) asm(LOAD_IF("u8", "%0") WORDS);
  if constexpr (sizeof(Word) == 2) asm(LOAD_IF("u16", "%0") WORDS);
  if constexpr (sizeof(Word) == 4) asm(LOAD_IF("b32", "%0") WORDS);
  if constexpr (sizeof(Word) == 8) asm(LOAD_IF("v2.b32", "{%0, %1}") WORDS);
  if constexpr (sizeof(Word) == 16) asm(LOAD_IF("v4.b32", "{%0, %1, %2, %3}") WORDS);
  if constexpr (sizeof(Word) < 4) __builtin_assume(words[0] < 1 << 8 * sizeof(Word));
  Word word;
  memcpy(&word, words, sizeof word);
  return word;
}

template <class Word> __device__ inline void storeSharedIf(unsigned mask, unsigned bit, unsigned to, Word word) {
#define STORE_IF(type, from) "{" IF_SET("%5", "%6") "st.shared." type " [%4], " from ";}"
#define STORED \
  ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(to), "r"(mask), "r"(bit), "h"(half) : "memory"
  unsigned words[4] = {};
  memcpy(words, &word, sizeof word);
  unsigned short half = words[0];  // widening it would cost an instruction
  if constexpr (sizeof(Word) == 1) asm volatile(STORE_IF("u8", "%7") STORED);
  if constexpr (sizeof(Word) == 2) asm volatile(STORE_IF("u16", "%7") STORED);
  if constexpr (sizeof(Word) == 4) asm volatile(STORE_IF("b32", "%0") STORED);
  if constexpr (sizeof(Word) == 8) asm volatile(STORE_IF("v2.b32", "{%0, %1}") STORED);
  if constexpr (sizeof(Word) == 16) asm volatile(STORE_IF("v4.b32", "{%0, %1, %2, %3}") STORED);
}

// A predicate, where C++ would branch around each store and its address.
__device__ inline void storeGlobalIf(bool wanted, void* to, uint2 word) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %3, 0;"
               "@wanted st.global" PLAIN_STORE_HINT ".v2.b32 [%0], {%1, %2};}"
               ::"l"(to), "r"(word.x), "r"(word.y), "r"(int(wanted)) : "memory");
}

__device__ inline void storeGlobalIf(bool wanted, void* to, unsigned char byte) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted st.global" PLAIN_STORE_HINT ".b8 [%0], %1;}"
               ::"l"(to), "r"(unsigned(byte)), "r"(int(wanted)) : "memory");
}

__device__ inline void fetchIntoL2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

__device__ inline void raiseGlobal(void* cell, int bits) { atomicMax((int*)cell, bits); }

// It fails as PyTorch's own kernels do, with a device-side assert.
__device__ inline void require(bool holds, const char* otherwise) {
  if (!holds) __assertfail(otherwise, "tma_transpose", 0, "", 1);
}

// Barriers

// The assembler moves no load past it. To save registers, it would wait for some loads before it issues the rest.
__device__ inline void endLoads() { __syncwarp(__activemask()); }

__device__ inline void initBarrier(char* barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(sharedAddress(barrier)), "r"(arrivals) : "memory");
}

__device__ inline void arriveAt(char* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(sharedAddress(barrier)) : "memory");
}

__device__ inline void arriveExpecting(char* barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               ::"r"(sharedAddress(barrier)), "r"(bytes) : "memory");
}

__device__ inline void waitAt(char* barrier) {
  asm volatile("{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra RETRY;}"
               ::"r"(sharedAddress(barrier)) : "memory");
}

// Asynchronous copies

// It takes no L2 policy: with one, CUDA 13.0's assembler emits an instruction that an H100 rejects as illegal.
template <bool kKeptInL1> __device__ inline void copyVector(char* to, const char* from) {
  unsigned address = sharedAddress(to);
  if (kKeptInL1) asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
}

__device__ inline void waitForVectors() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void copyBulk(char* to, const char* from, unsigned bytes, char* barrier) {
  asm volatile("{" LOAD_POLICY "mbarrier.expect_tx.shared.b64 [%3], %2;"
               "cp.async.bulk" OWN_SHARED ".global.mbarrier::complete_tx::bytes" LOAD_HINT
               " [%0], [%1], %2, [%3]" LOAD_OPERAND ";}"
               ::"r"(sharedAddress(to)), "l"(from), "r"(bytes), "r"(sharedAddress(barrier)) : "memory");
}

#define FOR_MAP_RANKS(COPY) \
  COPY(2, "%0, %1") COPY(3, "%0, %1, %2") COPY(4, "%0, %1, %2, %3") COPY(5, "%0, %1, %2, %3, %4")
#define BOX_OPERANDS "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "l"(map), "r"(sharedAddress(box))

template <int kAxes> __device__ inline void loadBox(char* box, const TensorMap* map, const int* at, char* barrier) {
#define LOAD_BOX(rank, coordinates)                                                                                  \
  if constexpr (kAxes == rank)                                                                                       \
    asm volatile("{" LOAD_POLICY "cp.async.bulk.tensor." #rank "d" OWN_SHARED ".global.mbarrier::complete_tx::bytes" \
                 LOAD_HINT " [%6], [%5, {" coordinates "}], [%7]" LOAD_OPERAND ";}"                                  \
                 ::BOX_OPERANDS, "r"(sharedAddress(barrier)) : "memory");
  FOR_MAP_RANKS(LOAD_BOX)
}

template <int kAxes> __device__ inline void storeBox(const char* box, const TensorMap* map, const int* at) {
#define STORE_BOX(rank, coordinates)                                                                           \
  if constexpr (kAxes == rank)                                                                                 \
    asm volatile("{" STORE_POLICY "cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group" STORE_HINT   \
                 " [%5, {" coordinates "}], [%6]" STORE_OPERAND ";}" ::BOX_OPERANDS : "memory");
  FOR_MAP_RANKS(STORE_BOX)
}

// Shows TMA what this thread has written to shared memory.
__device__ inline void fenceForBoxes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void waitUntilBoxesAreRead() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Arithmetic

__device__ inline float maxOrNan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float minOrNan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The assembler merges this into the conversions that give its halves. A shift or a permute costs three instructions.
// Volatile keeps the conversions in the order written, with few floats waiting in registers.
__device__ inline unsigned joined(unsigned short low, unsigned short high) {
  unsigned word;
  asm volatile("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
  return word;
}

// From a shift, the assembler would not see that two halves are neighbours, and would pair them with others.
__device__ inline unsigned short halfOf(unsigned word, bool isHigh) {
  unsigned short low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return isHigh ? high : low;
}

__device__ inline unsigned maxOfPairs(unsigned a, unsigned b) {
  asm("max.u16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Each is one instruction, good to two units in the last place, and takes subnormals as zeros.
__device__ inline float roughExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float roughInverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// As good, for subnormals too.
__device__ inline float roughQuotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ inline float floatOfHalf(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// On Hopper a move is one instruction for either half. For Blackwell it makes CUDA 13.2 spill in a fused quantize.
__device__ inline float floatOfBFloat(unsigned short bits) {
#if __CUDA_ARCH__ >= 1000
  return __uint_as_float(unsigned(bits) << 16);
#else
  float value;
  asm("mov.b32 %0, {0, %1};" : "=f"(value) : "h"(bits));
  return value;
#endif
}

__device__ inline unsigned halvesOfE4M3s(unsigned short pair) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// Arithmetic on the bits of halves. Each rounds once, and is never fused with the next.
#define OF_TWO_HALVES(name, instruction)                                      \
  __device__ inline unsigned short name(unsigned short a, unsigned short b) { \
    asm(instruction " %0, %0, %1;" : "+h"(a) : "h"(b));                       \
    return a;                                                                 \
  }
#define OF_HALVES(T, format)                                          \
  OF_TWO_HALVES(sumOf##T, "add.rn." format)                           \
  OF_TWO_HALVES(differenceOf##T, "sub.rn." format)                    \
  OF_TWO_HALVES(productOf##T, "mul.rn." format)                       \
  OF_TWO_HALVES(maxOf##T, "max.NaN." format)                          \
  OF_TWO_HALVES(minOf##T, "min.NaN." format)                          \
  __device__ inline unsigned short negativeOf##T(unsigned short x) {  \
    asm("neg." format " %0, %0;" : "+h"(x));                          \
    return x;                                                         \
  }
OF_HALVES(Half, "f16")
OF_HALVES(BFloat, "bf16")

// Two floats, rounded to nearest even, `low` in the low bits. The fp8 types saturate.
#define PAIR_OF(name, Pair, constraint, format)                                           \
  __device__ inline Pair name(float low, float high) {                                    \
    Pair pair;                                                                            \
    asm("cvt.rn." format ".f32 %0, %1, %2;" : constraint(pair) : "f"(high), "f"(low));    \
    return pair;                                                                          \
  }
PAIR_OF(pairOfHalves, unsigned, "=r", "f16x2")
PAIR_OF(pairOfBFloats, unsigned, "=r", "bf16x2")
PAIR_OF(pairOfE4M3s, unsigned short, "=h", "satfinite.e4m3x2")
PAIR_OF(pairOfE5M2s, unsigned short, "=h", "satfinite.e5m2x2")
