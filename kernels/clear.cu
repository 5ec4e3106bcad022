// The result of attention over no keys, for flash1.cu to start from.
#include "rows.cuh"

KERNEL clear(const Shape shape, const Tensor<4> o_part, const Tensor<4> lse_part) {
  const WorkTile work = begin_work(shape);
  const auto [row, column] = own_columns<8>(work);
  store_zeros(o_part.queries(work), row, column);
  if (column == 0) lse_part.statistics(work).store(row, 0, MINUS_INFINITY);
}
