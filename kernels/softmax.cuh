// Online softmax: the softmax of a row that is seen one tile at a time.
//
// Each row carries the largest score so far and the sum of exp(score - largest). When a tile
// raises the largest, all that was gathered before it shrinks by exp(old - new). The division by
// the sum waits until the end.
#pragma once
#include "scores.cuh"

// The running statistics of this lane's two rows.
struct OnlineSoftmax {
  float largest[2] = {MINUS_INFINITY, MINUS_INFINITY};  // scaled, and the same in all of a quad
  float sum[2] = {0.f, 0.f};                            // this lane's share
  float shrink[2] = {1.f, 1.f};                         // what the last tile did to earlier ones

  // With SINKS, each row begins with one score that has no value. Only the first split has it.
  DEVICE void start(const Shape& shape, const WorkTile& work, Rows rows) {
    if (!SINKS || work.split > 0) return;
    UNROLL for (int half = 0; half < 2; half++) {
      const int head = work.head + min(rows.head[half], HEADS_PER_TILE - 1);
      largest[half] = shape.sinks[head] * 1.442695f, sum[half] = 0.25f;
    }
  }

  // Turns a tile of scores into weights, exp2(score * scale - largest).
  template <int N>
  DEVICE void absorb(Fragment<N>& s, float scale) {
    float offset[2] = {0.f, 0.f};
#if !WITHOUT_RUNNING_MAX  // an ablation, which overflows on large scores
    float top[2] = {MINUS_INFINITY, MINUS_INFINITY};
    s.each([&](float& score, int half, int) { top[half] = fmaxf(top[half], score); });
    UNROLL for (int half = 0; half < 2; half++) {
      const float of_tile = __fmul_rn(max_over<4>(top[half]), scale);
      const float raised = fmaxf(largest[half], of_tile);
      offset[half] = or_zero(raised);
      shrink[half] = exp2_fast(largest[half] - offset[half]);
      largest[half] = raised;
      sum[half] *= shrink[half];
    }
#endif
    s.each([&](float& score, int half, int) {
      score = exp2_fast(fmaf(score, scale, -offset[half]));
      sum[half] += score;
    });
  }

  // The same without looking for the maximum, which is a third of the work. Any offset gives the
  // same result in the end, so the old one serves until a weight is too large for fp16, and that
  // shows in their sum. Then this changes nothing and returns false, for the whole warp. So it does
  // for a row that has seen no key yet, whose weights come out as infinity or NaN.
  template <int N>
  DEVICE bool try_absorb(Operand<N>& weights, const Fragment<N>& s, float scale) {
    float added[2] = {0.f, 0.f};
    UNROLL for (int j = 0; j < N / 8; j++)
      UNROLL for (int half = 0; half < 2; half++) {
        const float a = exp2_fast(fmaf(s.x[j][2 * half], scale, -largest[half]));
        const float b = exp2_fast(fmaf(s.x[j][2 * half + 1], scale, -largest[half]));
        weights.x[j / 2][j % 2 * 2 + half] = pack(a, b);
        added[half] += a + b;
      }
    if (!__all_sync(ALL_LANES, added[0] + added[1] < 16384.f)) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  // Whether the last tile raised the maximum of any of the warp's rows.
  DEVICE bool raised_any() const {
    return __any_sync(ALL_LANES, shrink[0] < 1.f || shrink[1] < 1.f);
  }

  template <int N>
  DEVICE void rescale(Fragment<N>& o) const { o.scale(shrink[0], shrink[1]); }

  // Divides the output by each row's sum, after which `largest` holds the row's log-sum-exp.
  // A row that saw no key gets zeros and -inf.
  template <int N>
  DEVICE void finish(Fragment<N>& o, float value_scale = 1.f) {
    float factor[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const float total = sum_over<4>(sum[half]);
      factor[half] = total > 0.f ? __fdividef(value_scale, total) : 0.f;
      largest[half] = or_zero(largest[half]) + __log2f(total);
    }
    o.scale(factor[0], factor[1]);
  }

  DEVICE void store_log_sum_exp(const Matrix<4>& to, int first_query) const {
    if (lane_in_quad() != 0) return;
    UNROLL for (int half = 0; half < 2; half++)
      to.store(first_query + quad() + 8 * half, 0, largest[half]);
  }
};

// Ends a forward work tile for 16 of its queries.
template <int N>
DEVICE void store_result(Fragment<N>& o, OnlineSoftmax& softmax, const Shape& shape,
                         const WorkTile& work, int first_query, const Output& out,
                         const LogSums& lse) {
  softmax.finish(o, SPLIT ? 1.f : shape.value_scale);
  store(out.results(work, 0, work.split), first_query, 0, o);
  if (STORES_LSE) softmax.store_log_sum_exp(lse.results(work, 0, work.split), first_query);
}
