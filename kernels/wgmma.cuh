// Hopper's warpgroup GEMMs (sm_90a). Four warps multiply 64 rows together, each ending with a
// Fragment of 16. The GEMMs run in the background, and read shared memory by themselves.
#pragma once
#include "fragment.cuh"
#include "hopper.cuh"

// Tells the tensor cores where an operand lies in some Panels. One instruction takes 32 bytes of
// the dimension that is summed over.
struct Descriptor {
  u32 low;  // the address, and above it the distance between panels, both in units of 16 bytes
  DEVICE Descriptor operator+(int bytes) const { return {low + bytes / 16}; }
  DEVICE u64 bits() const {
    constexpr u64 EIGHT_ROWS = 1024 / 16, SWIZZLE_128 = 1;
    return low | EIGHT_ROWS << 32 | SWIZZLE_128 << 62;
  }
};

// In a cluster, the upper bits of an address name the block. A Descriptor has no room for them.
template <class P>
DEVICE u32 own_address(const P& tile) {
  return shared_address(tile.bytes) & (JOINED ? 0x3ffff : ~0u);
}

// A K-major operand, from `row` of `panel` on: its sum runs along the rows, as in Q K^T.
template <class P>
struct KMajorDesc {
  static constexpr int TRANSPOSED = 0;
  const P& tile;
  int row, panel;
  DEVICE Descriptor slice(int k) const {
    const Descriptor start = {(own_address(tile) + row * 128) / 16 | 1 << 16};
    return start + ((panel + k / 4) * P::PANEL_BYTES + k % 4 * 32);
  }
};

// An MN-major operand, from `panel` on: its sum runs down the columns, as V's does in P V.
template <class P>
struct MnMajorDesc {
  static constexpr int TRANSPOSED = 1;
  const P& tile;
  int panel;
  DEVICE Descriptor slice(int k) const {
    const u32 address = own_address(tile) + panel * P::PANEL_BYTES;
    return Descriptor{address / 16 | P::PANEL_BYTES / 16 << 16} + k * 16 * 128;
  }
};

template <class P>
DEVICE KMajorDesc<P> k_major_desc(const P& tile, int row = 0, int panel = 0) {
  return {tile, row, panel};
}
template <class P>
DEVICE MnMajorDesc<P> mn_major_desc(const P& tile, int panel = 0) { return {tile, panel}; }

// The instruction names each of its accumulators, so every width needs a text of its own.
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BLOCK_8(j) "+f"(c.x[j][0]), "+f"(c.x[j][1]), "+f"(c.x[j][2]), "+f"(c.x[j][3])
#define VALUES_8 BLOCK_8(0)
#define VALUES_16 VALUES_8, BLOCK_8(1)
#define VALUES_32 VALUES_16, BLOCK_8(2), BLOCK_8(3)
#define VALUES_48 VALUES_32, BLOCK_8(4), BLOCK_8(5)
#define VALUES_64 VALUES_48, BLOCK_8(6), BLOCK_8(7)
#define VALUES_80 VALUES_64, BLOCK_8(8), BLOCK_8(9)
#define VALUES_96 VALUES_80, BLOCK_8(10), BLOCK_8(11)
#define VALUES_112 VALUES_96, BLOCK_8(12), BLOCK_8(13)
#define VALUES_128 VALUES_112, BLOCK_8(14), BLOCK_8(15)
#define VALUES_144 VALUES_128, BLOCK_8(16), BLOCK_8(17)
#define VALUES_160 VALUES_144, BLOCK_8(18), BLOCK_8(19)
#define VALUES_176 VALUES_160, BLOCK_8(20), BLOCK_8(21)
#define VALUES_192 VALUES_176, BLOCK_8(22), BLOCK_8(23)
#define VALUES_208 VALUES_192, BLOCK_8(24), BLOCK_8(25)
#define VALUES_224 VALUES_208, BLOCK_8(26), BLOCK_8(27)
#define VALUES_240 VALUES_224, BLOCK_8(28), BLOCK_8(29)
#define VALUES_256 VALUES_240, BLOCK_8(30), BLOCK_8(31)

#if FP8
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" NAMES_##N "}, "
#define TRANSPOSES(text) ""  // 8-bit operands cannot be transposed
#else
#define WGMMA(N) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." ELEMENT "." ELEMENT " {" NAMES_##N "}, "
#define TRANSPOSES(text) text
#endif

// c = a * b + (c if ADD), with a in shared memory or in registers. i0... number the inputs.
#define DEFINE_WGMMA(N, i0, i1, i2, i3, i4, i5, i6)                                               \
  template <int TRANSPOSE_A, int TRANSPOSE_B>                                                     \
  DEVICE void wgmma(Fragment<N>& c, Descriptor a, Descriptor b, int add) {                        \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #i2 ", 0;" WGMMA(N)                       \
                 "%" #i0 ", %" #i1 ", add, 1, 1" TRANSPOSES(", %" #i3 ", %" #i4) "; }"            \
                 : VALUES_##N                                                                     \
                 : "l"(a.bits()), "l"(b.bits()), "r"(add), "n"(TRANSPOSE_A), "n"(TRANSPOSE_B));   \
  }                                                                                               \
  template <int TRANSPOSE_B>                                                                      \
  DEVICE void wgmma(Fragment<N>& c, const u32 (&a)[4], Descriptor b, int add) {                   \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #i5 ", 0;" WGMMA(N)                       \
                 "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", add, 1, 1"                  \
                 TRANSPOSES(", %" #i6) "; }"                                                      \
                 : VALUES_##N                                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(add),           \
                   "n"(TRANSPOSE_B));                                                             \
  }
DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// The compiler does not know that a GEMM goes on writing its result after it has started. This
// stops it from moving other uses of the result across the point.
template <int N>
DEVICE void pin(Fragment<N>& c) {
  c.each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <int N>
DEVICE void pin(Operand<N>& a) {
  UNROLL for (int k = 0; k < N / 16; k++)
    UNROLL for (int e = 0; e < 4; e++) asm volatile("" : "+r"(a.x[k][e])::"memory");
}

DEVICE void begin_gemm() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_gemm() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts c = a * b, in SLICE_COUNT instructions. If `add` is set, the result is added to c.
template <int SLICE_COUNT, int N, class A, class B>
DEVICE void start_gemm(Fragment<N>& c, const A& a, const B& b, bool add = false) {
  if (add) pin(c);
  begin_gemm();
  UNROLL for (int k = 0; k < SLICE_COUNT; k++)
    wgmma<A::TRANSPOSED, B::TRANSPOSED>(c, a.slice(k), b.slice(k), add || k > 0);
  commit_gemm();
}

// The same with a in registers.
template <int N, int DEPTH, class B>
DEVICE void start_gemm(Fragment<N>& c, Operand<DEPTH>& a, const B& b, bool add = false) {
  pin(a);
  if (add) pin(c);
  begin_gemm();
  UNROLL for (int k = 0; k < DEPTH / 16; k++)
    wgmma<B::TRANSPOSED>(c, a.x[k], b.slice(k), add || k > 0);
  commit_gemm();
}

// The same with a in shared memory, but for its first columns, which are `held` in registers.
template <int SLICE_COUNT, int N, int HELD, class A, class B>
DEVICE void start_gemm(Fragment<N>& c, Operand<HELD>& held, const A& a, const B& b, bool add) {
  pin(held);
  if (add) pin(c);
  begin_gemm();
  UNROLL for (int k = 0; k < HELD / 16; k++)
    wgmma<B::TRANSPOSED>(c, held.x[k], b.slice(k), add || k > 0);
  UNROLL for (int k = HELD / 16; k < SLICE_COUNT; k++)
    wgmma<A::TRANSPOSED, B::TRANSPOSED>(c, a.slice(k), b.slice(k), add || k > 0);
  commit_gemm();
}

template <int N, int DEPTH, class B>
DEVICE void start_adding_gemm(Fragment<N>& c, Operand<DEPTH>& a, const B& b) {
  start_gemm(c, a, b, true);
}

// Waits for the GEMM that writes c. GEMMs end in order: PENDING later ones may still run.
template <int PENDING, int N>
DEVICE void wait_for_gemm(Fragment<N>& c) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(c);
}

// The reverse of load_matrices.
DEVICE void store_matrices(const u32 (&x)[4], u32 address) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]) : "memory");
}

// Reads a warp's 16 rows of a tile, from `row` on, to be a left operand.
template <int N, class P>
DEVICE void load_operand(Operand<N>& to, const P& tile, int row) {
  UNROLL for (int k = 0; k < N / 16; k++)
    load_matrices<false>(to.x[k], tile.at(row + lane() % 16, 32 * k + lane() / 16 * 16));
}

// The reverse, for a right operand or for TMA.
template <int N, class P>
DEVICE void store_operand(P& tile, int row, const Operand<N>& from) {
  UNROLL for (int k = 0; k < N / 16; k++)
    store_matrices(from.x[k], tile.at(row + lane() % 16, 32 * k + lane() / 16 * 16));
}
