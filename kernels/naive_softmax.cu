// Naive attention's second pass: P = softmax(S). A whole row fits in the registers of the threads
// that share it, so S is read once and P written once.
#include "naive_row.cuh"

KERNEL naive_softmax(const Shape shape, const Tensor<> s, const Tensor<> p) {
  const WorkTile work = begin_work(shape);
  const int query = own_query(work);
  RowPiece row;
  row.load(s.scores(work), query, 0);
  row.hide(shape, work, query, 0);
  ExponentialSum total;
  total.add(row);
  const float own_largest = total.largest;
  const float factor = exp2_fast(own_largest - or_zero(total.log_over_row()));
  row.apply([&](float weight) { return weight * factor; });
  row.store(p.scores(work), query, 0);
}
