// Thin names for the instructions that our kernels use on sm_80 and later.
// Shared memory is addressed by 32-bit offsets throughout, as the instructions take it.
#pragma once

#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32;
constexpr int WARPGROUP = 128;

// The shuffle tells the compiler that all lanes agree, which keeps the value in a uniform register.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / WARP, 0); }
DEVICE int lane_index() { return threadIdx.x % WARP; }

// A barrier that leaves out the block's other warps.
template <int COUNT>
DEVICE void sync_warps() {
  asm volatile("bar.sync 1, %0;" ::"n"(COUNT * WARP) : "memory");
}

// global + count * step_bytes, in one instruction. The compiler would take four, under branches.
template <typename T>
DEVICE T* moved(T* global, int count, int step_bytes) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(global) : "r"(count), "r"(step_bytes));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Written out, because the compiler splits some uint4 stores into four, which costs up to 10%.
DEVICE void store_vector(void* address, const u32 (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}
DEVICE void store_pair(void* address, float low, float high) {
  asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(low), "f"(high));
}

// For a small table that is to stay in L1, however much else streams past.
DEVICE float4 load_resident(const float4* address) {
  float4 v;
  asm volatile("ld.global.nc.L1::evict_last.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(address));
  return v;
}

DEVICE void load_shared(u32 (&words)[4], u32 address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}
DEVICE void store_shared(u32 address, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Where the 16 bytes at `address` go if rows are swizzled as TMA does it. Eight rows then differ in their banks.
template <int ROW_BYTES>
DEVICE u32 swizzled(u32 address) {
  return address ^ (address >> 3 & (ROW_BYTES - 16));
}

// ---- Tensor cores, by the warp

// d += a b. A lane's words lie in row lane / 4 of `a` and `d`, and in that column of `b`.
#define MMA_16X8(k, type, d, a, b0, b1)                                                            \
  asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." type "." type ".f32"                            \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// Four 8x8 matrices. Each lane gives the address of one row, and gets a pair from each column.
DEVICE void load_transposed_matrices(u32 (&pairs)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(row) : "memory");
}

// Transposes an 8x8 matrix of 16-bit numbers, of which a lane holds two neighbours in row lane / 4.
DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
