// Naive attention's first pass: S = Q K^T / sqrt(d), written to global memory. The backward pass
// makes dP = dO V^T in the same way, with SCALED unset.
//
// A block keeps TILE_Q rows of Q in registers and writes a strip of their scores. The writing is
// what takes the time.
#include "tile.cuh"

constexpr int M = TILE_Q / (THREADS / 32) / 16;  // fragments of 16 queries for each warp

KERNEL naive_scores(const Shape shape, const Tensor<> q, const Tensor<> k, const Tensor<> s) {
  const WorkTile work = begin_work(shape);
  const Tile<TILE_K, D> k_tiles{shared_address(shared_memory)};
  const Tile<TILE_Q, D> q_tile{k_tiles.end()};  // lies over K's second buffer
  const int own_row = 16 * M * warp();
  const Matrix<2> keys = k.keys(work), scores = s.scores(work);

  auto start_loading = [&](int iter) {
    if (iter < work.iters) k_tiles.buffer(iter % 2).load_async(keys, (work.first + iter) * TILE_K);
    commit_copies();
  };
  q_tile.load_async(q.queries(work), work.tile * TILE_Q);
  start_loading(0);
  wait_for_copies<0>();
  __syncthreads();

  Operand<D> queries[M];
  UNROLL for (int i = 0; i < M; i++)
    UNROLL for (int j = 0; j < D / 16; j++)
      RowsOf<Tile<TILE_Q, D>>{q_tile, own_row}.get(queries[i].x[j], i, j);

  for (int iter = 0; iter < work.iters; iter++) {
    wait_for_copies<0>();
    __syncthreads();
    start_loading(iter + 1);

    Fragment<TILE_K> products[M];
    multiply_transposed(products, InRegisters<D>{queries}, k_tiles.buffer(iter % 2));
    UNROLL for (int i = 0; i < M; i++) {
      if (SCALED) products[i].scale(shape.scale, shape.scale);
      store(scores, work.tile * TILE_Q + own_row + 16 * i, (work.first + iter) * TILE_K,
            products[i]);
    }
  }
}
