// For rows too long for naive_softmax.cu: a second reading of S writes P.
#include "naive_row.cuh"

KERNEL naive_normalise(const Shape shape, const Tensor<4> lse, const Tensor<> s, const Tensor<> p) {
  const WorkTile work = begin_work(shape);
  const int query = own_query(work);
  const float log_sum = lse.statistics(work).broadcast(query, first_in_row(), 0.f);
  for (int iter = 0; iter < work.iters; iter++) {
    RowPiece piece;
    piece.load(s.scores(work), query, iter);
    piece.hide(shape, work, query, iter);
    piece.exponentiate(log_sum);
    piece.store(p.scores(work), query, iter);
  }
}
