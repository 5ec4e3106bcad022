// The few instructions that CUDA C++ has no words for. All of them work from sm_80 on.
//
// Every kernel is compiled for one configuration, which iosim/gpu/sources.py takes from its launch:
//   BF16            16-bit numbers are bfloat16, not half
//   FP8, KV_BYTES   Q, K and V are all 8 bits wide; bytes in an element of K and V
//   HEAD_DIM, D     d itself, and d padded: to a multiple of 16 for wgmma, else to one of 64
//   VALUE_DIM, D_V  the same for V and O
//   LATENT          V is the first columns of K
//   PAGE_SIZE       tokens in a page of K and V, or 0
//   PAGES_PER_TILE, PAGE_BOX   the most that a tile can touch; the rows that always share one
//   TILE_Q, TILE_K  queries and keys in a tile of the score matrix
//   THREADS, MIN_BLOCKS, STAGES   a block's threads, blocks an SM must hold, pipeline stages
//   WITHOUT_...     takes one technique out, to measure what it is worth
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void
#define MINUS_INFINITY __int_as_float(0xff800000)

#if BF16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Tells the compiler that all lanes hold the same value, so that one register can serve the warp.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Stops the compiler from computing what follows from `value` once, before a loop, and then
// holding the results in registers that the loop cannot spare.
DEVICE u32 unhoisted(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Programmatic dependent launch, from Hopper on: a kernel may start before the one ahead of it in
// the stream has ended, and waits here for that. Until then it may read only its own tables. If it
// LEADS, the call's next kernel may start at once, which hides the cost of starting it.
//
// One that OVERLAPS needs nothing of the kernel ahead, which has itself waited before it let this
// one start. So it takes each SM as that comes free, and only has to end last.
DEVICE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
#if OVERLAPS
  asm volatile("fence.acq_rel.gpu;" ::: "memory");  // empties the SM's cache
#else
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
#if LEADS
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
#endif
}

DEVICE void outlast_previous_launch() {
#if OVERLAPS
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// ---- Numbers. Two 16-bit values travel together in one register, the first in its low half.

DEVICE u32 pack(float first, float second) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float2 unpack(u32 pair) {
  float2 x;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
      "cvt.f32." ELEMENT " %0, a; cvt.f32." ELEMENT " %1, b; }"
      : "=f"(x.x), "=f"(x.y) : "r"(pair));
  return x;
}

// The hardware's exponential is to base 2. So scores are scaled by log2(e) along with 1/sqrt(d),
// and every log-sum-exp is to base 2.
DEVICE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A row that has seen no key has a maximum of -inf, and -inf - -inf is NaN. Subtract 0 instead.
DEVICE float or_zero(float maximum) { return maximum == MINUS_INFINITY ? 0.f : maximum; }

// ---- Shared memory, by its 32-bit addresses.

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void store_shared(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Starts a copy of `bytes` (at most 16) from global memory, and fills the rest of 16 with zeros.
DEVICE void copy_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

DEVICE void copy_float_async(u32 to, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               ::"r"(to), "l"(from), "r"(exists ? 4 : 0) : "memory");
}

// Closes a group of copies. wait_for_copies<N> returns once at most N groups are unfinished.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// ---- Tensor cores.

// Reads four 8x8 matrices. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSE>
DEVICE void load_matrices(u32 (&x)[4], u32 address) {
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(address) : "memory");
}

// c (16x8, fp32) += a (16x16) * b (16x8), by one warp.
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
