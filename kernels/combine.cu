// Merges attention over separate ranges of keys. Each part's output is already normalised, and
// its weight is its sum of exponentials: this is the online softmax once more, over the parts.
#include "rows.cuh"

constexpr int AT_ONCE = 8;  // parts whose loads are in flight together

KERNEL combine(const Shape shape, const Tensor<4, VALUE_DIM> o_part, const Tensor<4> lse_part,
               const Tensor<2, VALUE_DIM> out, const Tensor<4> lse) {
  const WorkTile work = find_work(shape, blockIdx.x);
  follow_previous_launch();
  const auto [row, column] = own_columns<4>(work);
  if (row >= work.n || threadIdx.x >= TILE_Q * D / 4) return;

  float largest = MINUS_INFINITY, sum = 0.f;
  float4 o = {};
  for (int first = 0; first < shape.parts; first += AT_ONCE) {
    float log_sums[AT_ONCE];
    float4 outputs[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int part = first + i;
      const int source = part < shape.parts ? row : work.n;  // past the last part, load nothing
      log_sums[i] = lse_part.statistics(work, 0, part).broadcast(source, column == 0,
                                                                 MINUS_INFINITY);
      outputs[i] = o_part.queries(work, 0, part).load<float4>(source, column);
    }
    float raised = largest;
    UNROLL for (int i = 0; i < AT_ONCE; i++) raised = fmaxf(raised, log_sums[i]);
    const float shrink = exp2_fast(largest - or_zero(raised));
    o = {o.x * shrink, o.y * shrink, o.z * shrink, o.w * shrink};
    sum *= shrink;
    largest = raised;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const float weight = exp2_fast(log_sums[i] - or_zero(largest));
      const float4 x = outputs[i];
      o = {o.x + weight * x.x, o.y + weight * x.y, o.z + weight * x.z, o.w + weight * x.w};
      sum += weight;
    }
  }

  const float factor = sum > 0.f ? shape.value_scale / sum : 0.f;
  const uint2 rounded = {pack(o.x * factor, o.y * factor), pack(o.z * factor, o.w * factor)};
  out.queries(work).store(row, column, rounded);
  if (STORES_LSE && column == 0)
    lse.statistics(work).store(row, 0, or_zero(largest) + __log2f(sum));
}
