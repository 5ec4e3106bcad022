// GEMMs with keys and values that are stored in 8 bits (e4m3), for decode.cu.
//
// They are widened to 16 bits in registers, on their way to the tensor cores. ldmatrix moves
// bytes in pairs, so they arrive in the wrong lanes. No shuffle is needed for that: a sum does
// not mind the order of its terms, and the order of O's columns can be undone when it is stored.
#pragma once
#include "tile.cuh"

// Widens bytes FIRST and SECOND of x.
template <int FIRST, int SECOND>
DEVICE u32 widen(u32 x) {
  u32 pair;
#if !BF16 && __CUDA_ARCH__ >= 890
  const u16 bytes = __byte_perm(x, 0, SECOND << 4 | FIRST);
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#else
  // Shift the exponent and mantissa into place, then multiply to correct the exponent's bias.
  const u32 high = __byte_perm(x, 0, SECOND << 12 | FIRST << 4 | 0x0404);
  const u32 bits = high & 0x80008000 | (high & 0x7f007f00) >> (BF16 ? 4 : 1);
  const u32 bias = BF16 ? 0x7b807b80 /* 2^120 */ : 0x5c005c00 /* 2^8 */;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(bits), "r"(bias), "r"(0x80008000));
#endif
  return pair;
}

// s = q * k^T. Of every 16 columns, a lane gets 4t to 4t + 3 of K, and so takes those of Q.
template <int N, int ROWS, int KEYS>
DEVICE void multiply_transposed(Fragment<N> (&s)[1], const RowsOf<Tile<ROWS, D>>& q,
                                const Tile<KEYS, D, 1>& k, int first_key) {
  s[0].clear();
  UNROLL for (int column = 0; column < D; column += 32) {
    u32 a[2][4];
    UNROLL for (int i = 0; i < 2; i++)
      UNROLL for (int half = 0; half < 2; half++) {
        const u32 chunk =
            q.tile.at(q.row + 8 * half, column / 8 + 2 * i, quad(), lane_in_quad() / 2);
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                     : "=r"(a[i][half]), "=r"(a[i][half + 2])
                     : "r"(chunk + lane() % 2 * 8) : "memory");
      }
    UNROLL for (int j = 0; j < N / 16; j++) {
      u32 b[4];
      k.template read_across<false>(b, first_key + 16 * j, column / 16);
      UNROLL for (int i = 0; i < 4; i++)
        mma(s[0].x[2 * j + i / 2], a[i % 2], widen<0, 1>(b[i]), widen<2, 3>(b[i]));
    }
  }
}

// o += p * v. Of every 16 columns, o gets the even ones first and then the odd ones.
template <int DEPTH, int KEYS>
DEVICE void multiply_add(Fragment<D> (&o)[1], const InRegisters<DEPTH>& p,
                         const Tile<KEYS, D, 1>& v, int first_key, int first_column) {
  UNROLL for (int k = 0; k < DEPTH / 16; k++)
    UNROLL for (int chunk = 0; chunk < D / 16; chunk += 2) {
      u32 b[4];
      v.template read_down<true>(b, first_key + 16 * k, first_column / 16 + chunk);
      UNROLL for (int i = 0; i < 2; i++) {
        const u32 low = b[2 * i], high = b[2 * i + 1];
        mma(o[0].x[2 * (chunk + i)], p.operands->x[k], widen<0, 2>(low), widen<0, 2>(high));
        mma(o[0].x[2 * (chunk + i) + 1], p.operands->x[k], widen<1, 3>(low), widen<1, 3>(high));
      }
    }
}

// The column of O that a column of that fragment holds.
DEVICE int unscrambled(int column) { return column / 16 * 16 + column % 8 * 2 + column / 8 % 2; }
