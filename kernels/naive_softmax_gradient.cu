// The softmax's iteration of the naive backward pass: dS = P * (dP - delta). It needs no mask,
// since P is zero wherever a score was hidden.
#include "naive_row.cuh"

KERNEL naive_softmax_gradient(const Shape shape, const Tensor<4> deltas, const Tensor<> p,
                              const Tensor<> dp, const Tensor<> ds) {
  const WorkTile work = begin_work(shape);
  const int query = own_query(work);
  const float delta = deltas.statistics(work).broadcast(query, first_in_row(), 0.f);
  for (int iter = 0; iter < work.iters; iter++) {
    RowPiece weights, gradients;
    weights.load(p.scores(work), query, iter);
    gradients.load(dp.scores(work), query, iter);
    UNROLL for (int c = 0; c < CHUNKS; c++)
      UNROLL for (int i = 0; i < 4; i++) {
        const float2 w = unpack(weights.pairs[c][i]), g = unpack(gradients.pairs[c][i]);
        gradients.pairs[c][i] = pack(w.x * (g.x - delta), w.y * (g.y - delta));
      }
    gradients.store(ds.scores(work), query, iter);
  }
}
