// Naive attention's last pass: O = P V, with P read back from global memory.
//
// The backward pass makes dQ = dS K in the same way. With KEY_OUTER set the first operand is
// transposed, for dV = P^T dO and dK = dS^T Q, and the heads that share a KV head are summed.
#include "tile.cuh"

constexpr int M = OUTER_TILE / (THREADS / 32) / 16;  // fragments of 16 rows for each warp
constexpr int WIDTH = SLICE_WIDTH;

KERNEL naive_product(const Shape shape, const Tensor<> p, const Tensor<> v, const Tensor<> out) {
  const WorkTile work = begin_work(shape);
  using Weights = Tile<TILE_Q, TILE_K>;
  const Weights p_tiles{shared_address(shared_memory)};
  const Tile<INNER_TILE, WIDTH> v_tiles{p_tiles.end(STAGES)};
  const int own_row = 16 * M * warp(), outer = work.tile * OUTER_TILE, column = work.slice * WIDTH;
  const int iters = work.iters;

  auto start_loading = [&](int iter) {
    if (iter < iters) {
      const int head = HEADS_PER_TILE > 1 ? iter / work.tiles : 0;
      const int inner = (iter - head * work.tiles) * INNER_TILE;
      const int query = KEY_OUTER ? inner : outer, key = KEY_OUTER ? outer : inner;
      const Matrix<2> values = KEY_OUTER ? v.queries(work, head) : v.keys(work);
      p_tiles.buffer(iter % STAGES).load_async(p.scores(work, head), query, key);
      v_tiles.buffer(iter % STAGES).load_async(values, inner, column);
    }
    commit_copies();
  };
  // There is little arithmetic to hide a load behind, so several are in flight.
  for (int iter = 0; iter < STAGES - 1; iter++) start_loading(iter);

  Fragment<WIDTH> o[M];
  UNROLL for (int i = 0; i < M; i++) o[i].clear();

  for (int iter = 0; iter < iters; iter++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    start_loading(iter + STAGES - 1);

    const int buffer = iter % STAGES;
#if KEY_OUTER
    const ColumnsOf<Weights> weights{p_tiles.buffer(buffer), own_row};
#else
    const RowsOf<Weights> weights{p_tiles.buffer(buffer), own_row};
#endif
    multiply_add<INNER_TILE>(o, weights, v_tiles.buffer(buffer));
  }

  const float factor = SCALED ? shape.scale : shape.value_scale;
  UNROLL for (int i = 0; i < M; i++) {
    o[i].scale(factor, factor);
    store(KEY_OUTER ? out.keys(work) : out.queries(work), outer + own_row + 16 * i, column, o[i]);
  }
}
