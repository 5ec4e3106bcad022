// The tensor cores cannot read an 8-bit V down its columns. If many work tiles read V, a launch of
// transpose_v.cu comes first (V_TRANSPOSED). If few do, each transposes its tiles in shared memory,
// which slows its loop by a tenth, but takes no trip through HBM.
#pragma once
#include "flash3_consumer.cuh"

// A warpgroup transposes a panel where it lies, in squares of 16 x 16, and puts the keys in the
// order of fp8.cuh. A square and its mirror image have the same `row ^ column`, and a warp reads
// all the squares with one such number before it writes any.
DEVICE void transpose_panel(u32 panel) {
  constexpr u32 DOWN = 16 * 128, ACROSS = 16;  // to the next square. The swizzle lets XOR go there
  constexpr int PAIRS = D < 128 ? D / 32 : 4;  // of squares: an instruction moves two
  const u32 thread = unhoisted(threadIdx.x), key = thread % 16, second = thread / 16 % 2;
  const u32 apart = thread / 32 % 4 * 2, own = second * (DOWN + ACROSS);
  // ldmatrix takes columns in pairs. Half of the lanes store the odd one first, to avoid conflicts.
  const u32 column = 2 * key % 16 + (key / 8 ^ key / 4) % 2, bytes = second ? 0x7531 : 0x6420;
  const u32 from = (key * 128 | key % 8 * 16) ^ own ^ apart * DOWN;
  const u32 to = (column * 128 | column % 8 * 16) ^ own ^ apart * ACROSS;
  UNROLL for (int odd = 0; odd < 2; odd++) {
    u32 x[PAIRS][4], y[4];
    UNROLL for (int i = 0; i < PAIRS; i++)
      load_matrices<true>(x[i], panel + (from ^ odd * DOWN ^ 2 * i * (DOWN + ACROSS)));
    __syncwarp();
    UNROLL for (int i = 0; i < PAIRS; i++) {
      UNROLL for (int e = 0; e < 4; e++)
        y[e] = __byte_perm(x[i][e & 2], x[i][e | 1], bytes ^ e % 2 * 0x1111);
      store_matrices(y, panel + (to ^ odd * ACROSS ^ 2 * i * (DOWN + ACROSS)));
    }
  }
}

// The consumers take turns at it, while they wait for their scores.
DEVICE void prepare_values(const Consumer& me) {
  if (!V_TRANSPOSED && me.item % CONSUMERS != me.index) return;
  me.shared.v_ring.wait(me.item);
  if (V_TRANSPOSED) return;
  UNROLL for (int panel = 0; panel < Values::COUNT; panel++)
    transpose_panel(me.shared.v[me.item % STAGES].at(0, 128 * panel));
  publish_shared();
  me.shared.transposed[me.item % STAGES].arrive_as_warp();
}

DEVICE void wait_for_values(const Consumer& me) {
  if (!V_TRANSPOSED) me.shared.transposed[me.item % STAGES].wait(me.item / STAGES);
}
