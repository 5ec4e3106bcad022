// Merges attention over separate ranges of keys. Each part's output is already normalised, and
// its weight is its sum of exponentials: this is the online softmax once more, over the parts.
#pragma once
#include "global.cuh"

constexpr int AT_ONCE = 4;             // parts whose loads are in flight together
constexpr int PAIRS = 8 / PART_BYTES;  // of columns, in a thread's 16 bytes

struct alignas(4 * PAIRS) Rounded { u32 pairs[PAIRS]; };

DEVICE float2 pair_of(const uint4& part, int i) {
  const u32 words[4] = {part.x, part.y, part.z, part.w};
  if (PART_BYTES == 2) return unpack(words[i]);
  return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
}

// The sums of the parts so far, and of their weights, over exp2(largest).
struct Total {
  float largest, sum;
  float2 o[PAIRS];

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
  DEVICE void absorb(const float (&log_sums)[AT_ONCE], uint4 (&outputs)[AT_ONCE]) {
    float raised = largest;
    UNROLL for (float log_sum : log_sums)  // fmaxf would drop a NaN, and leave a row of zeros
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(raised) : "f"(log_sum));
    // These two keep the compiler from putting a load after the wait for an earlier one.
    UNROLL for (uint4& part : outputs) part.x = unhoisted(part.x);
    if (raised == MINUS_INFINITY) return;
    raise(raised);
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      add(log_sums[i], 1.f, [&](int j) { return pair_of(outputs[i], j); });
  }

  // Stores its columns of O, and with the first of them the row's log-sum-exp.
  DEVICE void store(const Shape& shape, const Matrix<2>& out, const Matrix<4>& lse, int row,
                    int column) const {
    const float factor = sum > 0.f ? __fdividef(shape.value_scale, sum) : 0.f;
    Rounded rounded;
    UNROLL for (int j = 0; j < PAIRS; j++)
      rounded.pairs[j] = pack(o[j].x * factor, o[j].y * factor);
    out.store(row, column, rounded);
    if (STORES_LSE && column == 0) lse.store(row, 0, or_zero(largest) + __log2f(sum));
  }
};
