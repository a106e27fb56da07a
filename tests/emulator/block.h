// A block of CUDA threads on the CPU, as fibers. A test aid for indexing and barriers; never a stand-in for a GPU run.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)

enum Fault { kDeadlock = 1, kOutOfBounds = 2, kMisaligned = 4, kSharedOverrun = 8, kUnfencedStore = 16, kFailedAssert = 32 };
struct Dim { unsigned x, y, z; };
struct Launch { Dim grid; unsigned threads, shared_bytes, range_count; char** ranges; void** arguments; };

static Dim threadIdx, blockIdx, gridDim;
static Launch launch;
static int faults;
static long progress;
constexpr unsigned kArenaBytes = 228 * 1024;
extern "C" {
alignas(1024) char array[kArenaBytes];
}

static void checkGlobal(const void* pointer, long bytes, long slack = 1) {
  for (unsigned i = 0; i < launch.range_count; ++i) {
    long begin = long(launch.ranges[2 * i]) / slack * slack, end = long(launch.ranges[2 * i + 1]);
    if (begin <= long(pointer) && long(pointer) + bytes <= end) return;
  }
  faults |= kOutOfBounds;
}

static void checkShared(long offset, long bytes) {
  if (offset < 0 || offset + bytes > launch.shared_bytes) faults |= kSharedOverrun;
}

static void checkAligned(const void* pointer, long bytes) {
  if (long(pointer) % bytes) faults |= kMisaligned;
}

// ucontext would make a system call at every switch.
extern "C" void switchStack(void** save, void* resume);
asm(".text; switchStack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

static void *scheduler, *fibers[1024];
static bool finished[1024];
static void yield() { switchStack(&fibers[threadIdx.x], scheduler); }

static unsigned waiting, generation, fences, fences_at_sync;
static void __syncthreads() {
  unsigned mine = generation;
  ++progress;
  if (++waiting == launch.threads) waiting = 0, ++generation, fences_at_sync = fences;
  while (generation == mine) yield();
}

// It waits for the warp alone, so that it hides no missing barrier.
static unsigned warp_calls[32];
static const int* ofAllLanes(int own) {
  static int values[32][2][32];
  unsigned warp = threadIdx.x / 32, round = warp_calls[warp]++ / 32;
  values[warp][round % 2][threadIdx.x % 32] = own;
  ++progress;
  while (warp_calls[warp] / 32 == round) yield();
  return values[warp][round % 2];
}

static int __shfl_xor_sync(unsigned, int own, int distance) { return ofAllLanes(own)[threadIdx.x % 32 ^ distance]; }

static int __reduce_max_sync(unsigned, int own) {
  const int* all = ofAllLanes(own);
  for (int lane = 0; lane < 32; ++lane) own = all[lane] > own ? all[lane] : own;
  return own;
}

template <int... I> struct Places {};
template <class... P, int... I> void unpack(void (*kernel)(P...), Places<I...>) { kernel(*(P*)launch.arguments[I]...); }
template <class... P> void callKernel(void (*kernel)(P...)) { unpack(kernel, Places<__integer_pack(int(sizeof...(P)))...>{}); }
static void enterKernel();  // follows the kernel's source
static void resetCopies();

static void runThread() {
  enterKernel();
  finished[threadIdx.x] = true, ++progress;
  yield();
}

extern "C" int emulate(const Launch* requested) {
  constexpr long kStack = 1 << 17;
  static char* stacks = (char*)aligned_alloc(64, 1024 * kStack);
  launch = *requested, faults = waiting = 0;
  memset(warp_calls, 0, sizeof warp_calls);
  auto [nx, ny, nz] = gridDim = launch.grid;
  for (unsigned block = 0; block < nx * ny * nz; ++block) {
    blockIdx = {block % nx, block / nx % ny, block / nx / ny};
    memset(array, 0xff, launch.shared_bytes);
    resetCopies();
    fences = fences_at_sync = 0;
    for (unsigned t = 0; t < launch.threads; ++t) {
      void** top = (void**)(stacks + (t + 1) * kStack) - 8;
      top[6] = (void*)runThread, fibers[t] = top, finished[t] = false;
    }
    for (unsigned left = launch.threads; left;) {
      long before = progress;
      for (unsigned i = 0; i < launch.threads; ++i) {
        unsigned t = block % 2 ? i : launch.threads - 1 - i;  // both orders, so that a missing barrier shows
        if (finished[t]) continue;
        threadIdx = {t, 0, 0};
        switchStack(&scheduler, fibers[t]);
        left -= finished[t];
      }
      if (progress == before) return faults | kDeadlock;
    }
  }
  return faults;
}
