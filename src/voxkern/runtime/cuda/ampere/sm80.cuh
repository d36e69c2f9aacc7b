// Thin names for the sm_80 instructions that stand in for TMA and wgmma's own reads.
#pragma once
#include "ptx.cuh"

// Copies `bytes` of a 16-byte vector, and fills the rest with zeros. With no bytes, `from` is not read.
// A caller may take a line's other sectors much later, so L2 fetches all of it now.
// Unless IS_PARTIAL, `bytes` is 0 or 16, which takes five instructions fewer.
template <bool IS_PARTIAL>
DEVICE void copy_async(u32 to, const void* from, int bytes, int wanted) {
  if constexpr (IS_PARTIAL)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;}"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(wanted) : "memory");
  else
    asm volatile("{.reg .pred p, none; setp.ne.b32 p, %3, 0; setp.eq.b32 none, %2, 0;"
                 " @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, none;}"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(wanted) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest PENDING groups.
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// One arrival, which comes once this thread's copies so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// sm_80 can only poll a barrier. A warp that did not sleep would take issue slots from the others.
DEVICE void barrier_wait(u32 barrier, u32 parity, u32 nanoseconds) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1; @p bra done;"
      " nanosleep.u32 %2; bra again; done:}"
      ::"r"(barrier), "r"(parity), "r"(nanoseconds) : "memory");
}

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Four matrices of eight rows of 16 bytes. Each lane gives the address of one row, and gets a word of each matrix.
DEVICE void load_matrices(u32 (&words)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

// From sm_100 on, ptxas would load matrices so far ahead that it spills.
DEVICE void limit_lookahead() {
#if __CUDA_ARCH__ >= 1000
  __syncwarp();
#endif
}

// Tensor cores would truncate.
DEVICE u32 rounded_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}
