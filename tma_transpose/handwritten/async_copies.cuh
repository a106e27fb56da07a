// The instructions that copy_runs.cuh needs. CACHE_HINT and CACHE_POLICY add an L2 policy to a copy, or nothing.
using uintptr_t = unsigned long long;

__device__ inline unsigned sharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline void copyVector(char* to, const char* from) {
  asm volatile("{" CACHE_POLICY "cp.async.cg.shared.global" CACHE_HINT " [%0], [%1], 16" CACHE_OPERAND ";}"
               ::"r"(sharedAddress(to)), "l"(from) : "memory");
}

__device__ inline void waitForVectors() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void initBarrier(char* barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(sharedAddress(barrier)), "r"(arrivals) : "memory");
}

__device__ inline void copyBulk(char* to, const char* from, unsigned bytes, char* barrier) {
  asm volatile("{" CACHE_POLICY "mbarrier.expect_tx.shared.b64 [%3], %2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" CACHE_HINT
               " [%0], [%1], %2, [%3]" CACHE_OPERAND ";}"
               ::"r"(sharedAddress(to)), "l"(from), "r"(bytes), "r"(sharedAddress(barrier)) : "memory");
}

__device__ inline void arriveAt(char* barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(sharedAddress(barrier)) : "memory");
}

__device__ inline void waitAt(char* barrier) {
  asm volatile("{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra RETRY;}"
               ::"r"(sharedAddress(barrier)) : "memory");
}
