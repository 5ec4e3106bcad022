// Adds up the parts of dK and dV that the work tiles of a split backward pass left, and rounds
// them.
#include "rows.cuh"

DEVICE void sum_parts(const Shape& shape, const WorkTile& work, const Tensor<4>& parts,
                      const Tensor<>& out) {
  const auto [row, column] = own_columns<4>(work);
  float4 sum = {};
  _Pragma("unroll 4") for (int part = 0; part < work.splits; part++) {
    const float4 x = parts.keys(work, part).load<float4>(row, column);
    sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
  }
  out.keys(work).store(row, column, uint2{pack(sum.x, sum.y), pack(sum.z, sum.w)});
}

KERNEL finish_dk_dv(const Shape shape, const Tensor<4> dk_part, const Tensor<4> dv_part,
                    const Tensor<> dk, const Tensor<> dv) {
  const WorkTile work = begin_work(shape);
  sum_parts(shape, work, dk_part, dk);
  sum_parts(shape, work, dv_part, dv);
}
