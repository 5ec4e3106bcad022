// For rows too long for naive_softmax.cu: a first reading of S finds each row's log-sum-exp.
#include "naive_row.cuh"

KERNEL naive_row_statistics(const Shape shape, const Tensor<> s, const Tensor<4> lse) {
  const WorkTile work = begin_work(shape);
  const int query = own_query(work);
  ExponentialSum total;
  for (int iter = 0; iter < work.iters; iter++) {
    RowPiece piece;
    piece.load(s.scores(work), query, iter);
    piece.hide(shape, work, query, iter);
    total.add(piece);
  }
  const float log_sum = total.log_over_row();
  if (first_in_row()) lse.statistics(work).store(query, 0, log_sum);
}
