// Scales the sum that the tiled backward pass gathered in fp32, and rounds it to 16 bits.
#include "rows.cuh"

KERNEL finish_dq(const Shape shape, const Tensor<4> dq_sum, const Tensor<> dq) {
  const WorkTile work = begin_work(shape);
  const auto [row, column] = own_columns<8>(work);
  const float4 a = dq_sum.queries(work).load<float4>(row, column);
  const float4 b = dq_sum.queries(work).load<float4>(row, column + 4);
  auto scaled = [&](float x, float y) { return pack(x * shape.scale, y * shape.scale); };
  const uint4 rounded = {scaled(a.x, a.y), scaled(a.z, a.w), scaled(b.x, b.y), scaled(b.z, b.w)};
  dq.queries(work).store(row, column, rounded);
}
