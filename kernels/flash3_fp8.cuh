// flash3.cu's main loop when Q, K, V and P are 8 bits wide.
//
// In 8 bits the tensor cores keep only about 14 bits of a running sum, and drop the rest. Over a
// long row that loses a large part of O. So each tile's P V starts from zero, and is added to O in
// fp32. Its registers are those of the scores, so only other consumers' work overlaps the softmax.
//
// The GEMMs are so fast that exponentials would set the pace. But a floating-point number's bits,
// read as an integer, are nearly its logarithm (Schraudolph, 1999), and in e4m3 that is off by less
// than the rounding is. So a weight's byte is a linear function of its score. The tensor cores then
// add up each row's weights, as they were rounded.
#pragma once
#include "flash3_transpose.cuh"
#include "fp8.cuh"

constexpr float TOP = 8.807355f, TOP_BYTE = 126.f;  // e4m3's largest, 448: its log2, and its bits
constexpr float DEEPEST = 24.f;           // a tile's offset is at most so far below the row's sum
constexpr int PIECE = D < 128 ? D : 128;  // columns of O in one GEMM

// As OnlineSoftmax::absorb, but for the sums. e4m3 spans only 2^15, so each tile is weighed against
// its own maximum: else one large score early in a row would turn all later weights to zero.
DEVICE void weigh(Operand<TILE_K / 2>& p, Fragment<TILE_K>& s, OnlineSoftmax& softmax,
                  float scale) {
  float top[2] = {MINUS_INFINITY, MINUS_INFINITY}, origin[2];
  s.each([&](float& score, int half, int) { top[half] = fmaxf(top[half], score); });
  UNROLL for (int half = 0; half < 2; half++) {  // rounded so that no byte is over TOP_BYTE
    float& largest = softmax.largest[half];
    const float of_tile = __fmaf_ru(max_over<4>(top[half]), scale, -TOP);
    const float offset = fmaxf(of_tile, largest + __log2f(softmax.sum[half]) - DEEPEST);
    softmax.shrink[half] = exp2_fast(largest - or_zero(offset));
    origin[half] = __fmaf_rd(or_zero(offset), -8 * ONE_BIT, (TOP_BYTE - 8 * TOP) * ONE_BIT);
    largest = offset;
  }
  const float slope = 8 * ONE_BIT * scale;
  s.each([&](float& score, int half, int) { score = fmaf(score, slope, origin[half]); });
  round_to_bytes(p, s);
}

DEVICE void attend(Consumer& me, Fragment<D>& o, OnlineSoftmax& softmax) {
  Storage& shared = me.shared;
  for (; me.remaining > 0; me.item++) {
    Fragment<TILE_K> s;
    shared.k_ring.wait(me.item);
    const auto here = me.start_scores(s);
    prepare_values(me);
    wait_for_gemm<0>(s);
    me.accept_scores(s, here);
    Operand<TILE_K / 2> p;
    weigh(p, s, softmax, me.shape.scale_log2);

    Fragment<8> sums;
    wait_for_values(me);
    start_gemm(sums, p, k_major_desc(shared.quarters));
    UNROLL for (int column = 0; column < D; column += PIECE) {
      Fragment<PIECE> fresh;
      start_gemm(fresh, p, k_major_desc(shared.v[me.item % STAGES], column));
      wait_for_gemm<0>(fresh);
      if (column + PIECE == D) shared.v_ring.release(me.item);
      UNROLL for (int j = 0; j < PIECE / 8; j++)
        UNROLL for (int e = 0; e < 4; e++) {
          float& sum = o.x[column / 8 + j][e];
          sum = fmaf(sum, softmax.shrink[e / 2], fresh.x[j][e]);
        }
    }
    pin(sums);
    UNROLL for (int half = 0; half < 2; half++)
      softmax.sum[half] = fmaf(softmax.sum[half], softmax.shrink[half], sums.x[0][2 * half]);
  }
}
