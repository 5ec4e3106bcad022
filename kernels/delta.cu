// The softmax's gradient needs each row's sum of dP * P. That equals the sum of dO * O, which
// takes d products and not n. The tiled backward pass also has its sum for dQ cleared here.
#include "rows.cuh"

KERNEL delta(const Shape shape, const Tensor<> d_out, const Tensor<> out, const Tensor<4> deltas,
             const Tensor<4> dq_sum) {
  const WorkTile work = begin_work(shape);
  const auto [row, column] = own_columns<8>(work);
  const uint4 a = d_out.queries(work).load<uint4>(row, column);
  const uint4 b = out.queries(work).load<uint4>(row, column);
  const u32 left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
  UNROLL for (int i = 0; i < 4; i++) {  // leaving out the padding at the end of a row
    const float2 x = unpack(left[i]), y = unpack(right[i]);
    if (column + 2 * i < HEAD_DIM) sum += x.x * y.x;
    if (column + 2 * i + 1 < HEAD_DIM) sum += x.y * y.y;
  }
  sum = sum_over<D / 8>(sum);
  if (column == 0) deltas.statistics(work).store(row, 0, sum);
  if (dq_sum.data) store_zeros(dq_sum.queries(work), row, column);
}
