// Merges attention over separate ranges of keys. Each part's output is already normalised, and
// its weight is its sum of exponentials: this is the online softmax once more, over the parts.
#pragma once
#include "global.cuh"

template <int PAIRS>
struct alignas(4 * PAIRS) Rounded { u32 pairs[PAIRS]; };

// Some pairs of a row's columns. It holds the sums of the parts so far, and of their weights, over
// exp2(largest).
template <int PAIRS>
struct Total {
  float largest, sum;
  float2 o[PAIRS];

  // The largest of these and its own. fmaxf would drop a NaN, and leave a row of zeros.
  template <int COUNT>
  DEVICE float largest_with(const float (&log_weights)[COUNT]) const {
    float top = largest;
    UNROLL for (float one : log_weights) asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(one));
    return top;
  }
  DEVICE void raise(float raised) {
    const float shrink = exp2_fast(largest - or_zero(raised));
    UNROLL for (float2& pair : o) pair = {pair.x * shrink, pair.y * shrink};
    sum *= shrink, largest = raised;
  }
  template <class F>
  DEVICE void add(float log_weight, float own_sum, F pair) {
    const float weight = exp2_fast(log_weight - or_zero(largest));
    UNROLL for (int j = 0; j < PAIRS; j++)
      o[j] = {o[j].x + weight * pair(j).x, o[j].y + weight * pair(j).y};
    sum += weight * own_sum;
  }

  DEVICE float log_sum() const { return or_zero(largest) + __log2f(sum); }
  DEVICE Rounded<PAIRS> output(float value_scale) const {
    const float factor = sum > 0.f ? __fdividef(value_scale, sum) : 0.f;
    Rounded<PAIRS> rounded;
    UNROLL for (int j = 0; j < PAIRS; j++)
      rounded.pairs[j] = pack(o[j].x * factor, o[j].y * factor);
    return rounded;
  }

  // Stores its columns of O, and with the first of them the row's log-sum-exp.
  DEVICE void store(float value_scale, const Matrix<2>& out, const Matrix<4>& lse, int row,
                    int column) const {
    out.store(row, column, output(value_scale));
    if (STORES_LSE && column == 0) lse.store(row, 0, log_sum());
  }
};
