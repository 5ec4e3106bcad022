// The elementwise steps of the tiled backward pass.
//
// Its tiles are transposed: rows are keys and columns are queries. That way P^T and dS^T come out
// of the registers ready to be the left operands of dV += P^T dO and dK += dS^T Q.
#pragma once
#include "fragment.cuh"

// Sets hidden probabilities to 0. The fragment's first row is the key `first_key`.
template <int N>
DEVICE void hide_probabilities(Fragment<N>& s, const Shape& shape, const WorkTile& work,
                               Iteration iter, int first_key) {
  if (!iter.masked) return;
  const int keys[2] = {first_key + quad(), first_key + quad() + 8};
  if (iter.only_ragged) {  // as in all the iterations of a last tile, which may end the launch
    UNROLL for (int half = 0; half < 2; half++)
      if (keys[half] >= work.n_kv)
        s.each([&](float& p, int own, int) { if (own == half) p = 0.f; });
    return;
  }
  // The queries that see each of this lane's two keys, relative to its first column. Comparing with
  // these takes longer than keep_only, but fewer registers.
  const int own = 2 * lane_in_quad(), origin = iter.tile * TILE_Q + own;
  int first[2], stop[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const Range<true> seen(shape, work, keys[half]);
    first[half] = seen.first - origin;
    stop[half] = keys[half] < work.n_kv ? seen.stop - origin : 0;
  }
  s.each([&](float& probability, int half, int column) {
    const int offset = column - own;
    if (offset < first[half] || offset >= stop[half] ||
        !block_is_kept(shape, origin + offset, keys[half]))
      probability = 0.f;
  });
}

// Turns scores into probabilities. With each query's log-sum-exp at hand, no maximum or sum has
// to be found: that one number a row is what the forward pass stores in place of P.
template <int N>
DEVICE void recompute_probabilities(Fragment<N>& s, const float* log_sums, const Shape& shape,
                                    const WorkTile& work, Iteration iter, int first_key) {
  s.each([&](float& score, int, int query) {
    score = exp2_fast(fmaf(score, shape.scale_log2, -log_sums[query]));
  });
  hide_probabilities(s, shape, work, iter, first_key);
}

// Turns dP into dS = P * (dP - delta).
template <int N>
DEVICE void softmax_gradient(Fragment<N>& dp, const Fragment<N>& p, const float* deltas) {
  UNROLL for (int j = 0; j < N / 8; j++)
    UNROLL for (int e = 0; e < 4; e++)
      dp.x[j][e] = p.x[j][e] * (dp.x[j][e] - deltas[8 * j + 2 * lane_in_quad() + e % 2]);
}

// Where a work tile leaves dK or dV: in place, or if the loop is SPLIT as an fp32 part of it.
using KeyGradient = Tensor<SPLIT ? 4 : 2>;
