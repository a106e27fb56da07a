// The instructions that copy_runs.cuh needs. The CACHE_ macros add an L2 policy to a bulk copy, or nothing.
using uintptr_t = unsigned long long;

__device__ inline unsigned sharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ inline const char* sharedPointer(unsigned address) { return (char*)__cvta_shared_to_generic(address); }

// The assembler makes this one predicated add, and tests seven bits of a mask at once. C++ gives three instructions.
__device__ inline void addIfSet(unsigned& sum, int addend, unsigned mask, unsigned bit) {
  asm("{.reg .pred set; .reg .b32 found; and.b32 found, %2, %3; setp.ne.u32 set, found, 0; @set add.s32 %0, %0, %1;}"
      : "+r"(sum) : "r"(addend), "r"(mask), "r"(bit));
}

// It takes no L2 policy: with one, CUDA 13.0's assembler emits an instruction that an H100 rejects as illegal.
__device__ inline void copyVector(char* to, const char* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(sharedAddress(to)), "l"(from) : "memory");
}

// Left to itself, the compiler splits a store whose address it has rounded into four, which halves the speed.
__device__ inline void storeVector(void* to, uint4 vector) {
  asm volatile("st.global" STORE_HINT ".v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w));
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
