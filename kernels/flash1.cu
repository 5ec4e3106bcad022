// FlashAttention-1's order: a block keeps TILE_K keys and values, and streams the queries past.
//
// A query's output is unfinished until the last key tile, so every iteration fetches it from global
// memory, adds this tile's share, and writes it back. One block must take a head's key tiles in
// turn, which leaves most of the card idle unless there are many heads. flash2.cu mends both by
// swapping the loops.
#include "softmax.cuh"
#include "tile.cuh"

// Keys whose scores are in registers at once.
constexpr int ROOM = D > 128 ? 32 : 64, PIECE = TILE_K < ROOM ? TILE_K : ROOM;

KERNEL flash1(const Shape shape, const Tensor<> k, const Tensor<> v, const Tensor<> q,
              const Tensor<4> o_part, const Tensor<4> lse_part) {
  WorkTile work = begin_work(shape);
  const Tile<TILE_K, D> k_tile{shared_address(shared_memory)}, v_tile{k_tile.end()};
  const Tile<TILE_Q, D> q_tiles{v_tile.end()};
  const Matrix<4> outputs = o_part.queries(work), log_sums = lse_part.statistics(work);

  auto start_loading = [&](int iter) {
    if (iter < work.iters)
      q_tiles.buffer(iter % 2).load_async(q.queries(work),
                                          find_iter(shape, work, iter).tile * TILE_Q);
    commit_copies();
  };

  for (work.tile = 0; work.tile * TILE_K < work.n_kv; work.tile++) {
    find_iters(shape, work);
    k_tile.load_async(k.keys(work), work.tile * TILE_K);
    v_tile.load_async(v.keys(work), work.tile * TILE_K);
    start_loading(0);

    for (int iter = 0; iter < work.iters; iter++) {
      const Iteration here = find_iter(shape, work, iter);
      const int first_query = here.tile * TILE_Q + 16 * warp();

      // A normalised output with log-sum-exp L is a running one with maximum L and sum 1.
      Fragment<D> o[1];
      OnlineSoftmax softmax;
      load(o[0], outputs, first_query);
      UNROLL for (int half = 0; half < 2; half++) {
        const int query = first_query + quad() + 8 * half;
        softmax.largest[half] = log_sums.broadcast(query, lane_in_quad() == 0, MINUS_INFINITY);
        softmax.sum[half] = 0.25f;
      }

      wait_for_copies<0>();
      __syncthreads();
      start_loading(iter + 1);

      NO_UNROLL for (int key = 0; key < TILE_K; key += PIECE) {
        Fragment<PIECE> s[1];
        Operand<PIECE> p;
        multiply_transposed(s, RowsOf<Tile<TILE_Q, D>>{q_tiles.buffer(iter % 2), 16 * warp()},
                            k_tile, key);
        if (here.masked)
          hide_scores(s[0], shape, work, rows_from(first_query), work.tile * TILE_K + key);
        softmax.absorb(s[0], shape.scale_log2);
        softmax.rescale(o[0]);
        round_to_operand(p, s[0]);
        multiply_add<PIECE>(o, InRegisters<PIECE>{&p}, v_tile, key);
      }

      softmax.finish(o[0]);
      const int row = unhoisted(first_query);  // or the loads' addresses stay in registers
      store(outputs, row, 0, o[0]);
      softmax.store_log_sum_exp(log_sums, row);
    }
    wait_for_copies<0>();
    __syncthreads();  // before K and V are overwritten
  }
}
