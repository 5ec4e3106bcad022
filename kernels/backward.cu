// The tiled backward pass. A block keeps TILE_K keys and values with their gradients, and streams
// Q and dO past them. Each tile of P is recomputed, which costs one GEMM and saves a load.
//
// Each warp owns 16 keys, and so 16 rows of dK and dV. But dQ = dS K sums over all the keys: the
// warps pool dS in shared memory, and blocks add their shares of dQ by atomics.
#include "gradient.cuh"
#include "tile.cuh"

constexpr int WIDTH = SLICE_WIDTH;  // columns of the gradients that this block computes
constexpr int DQ_ROW_WARPS = TILE_Q / 16, DQ_WIDTH = WIDTH / (THREADS / 32 / DQ_ROW_WARPS);

template <int N>
DEVICE void add_atomically(const Matrix<4>& to, int row, int column, const Fragment<N>& from) {
  UNROLL for (int half = 0; half < 2; half++)
    UNROLL for (int j = 0; j < N / 8; j++) {
      const int r = row + quad() + 8 * half, c = column + 8 * j + 2 * lane_in_quad();
      if (!to.clip(r, c, 2, STORED)) continue;
      const float2 pair = {from.x[j][2 * half], from.x[j][2 * half + 1]};
#if __CUDA_ARCH__ >= 900
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
                   ::"l"(to.at(r, c)), "f"(pair.x), "f"(pair.y));
#else
      atomicAdd(reinterpret_cast<float*>(to.at(r, c)), pair.x);
      atomicAdd(reinterpret_cast<float*>(to.at(r, c + 1)), pair.y);
#endif
    }
}

KERNEL backward(const Shape shape, const Tensor<> k, const Tensor<> v, const Tensor<> q,
                const Tensor<> d_out, const Tensor<4> lse, const Tensor<4> delta,
                const Tensor<4> dq_sum, const KeyGradient dk, const KeyGradient dv) {
  const WorkTile& work = begin_shared_work(shape);
  using Keys = Tile<TILE_K, D>;
  using Pooled = Tile<TILE_K, TILE_Q>;
  auto statistics = reinterpret_cast<float(*)[2][TILE_Q]>(shared_memory);  // [buffer][lse, delta]
  const Keys k_tile{shared_address(statistics + 2)}, v_tile{k_tile.end()};
  const Tile<TILE_Q, D> q_tiles{v_tile.end()}, do_tiles{q_tiles.end(2)};
  const Pooled ds_tile{do_tiles.end(2)};
  const int own_row = 16 * warp(), column = work.slice * WIDTH, iters = work.iters;
  auto first_key = [&] { return work.tile * TILE_K + own_row; };  // no register is left to keep it

  auto start_loading = [&](int index) {
    if (index < iters) {
      const Iteration iter = find_iter(shape, work, index);
      const int buffer = index % 2, query = iter.tile * TILE_Q + threadIdx.x;
      q_tiles.buffer(buffer).load_async(q.queries(work, iter.head), iter.tile * TILE_Q);
      do_tiles.buffer(buffer).load_async(d_out.queries(work, iter.head), iter.tile * TILE_Q);
      if (threadIdx.x < TILE_Q)
        UNROLL for (int i = 0; i < 2; i++) {
          const Matrix<4> from = (i ? delta : lse).statistics(work, iter.head);
          copy_float_async(shared_address(&statistics[buffer][i][threadIdx.x]), from.at(query, 0),
                           from.clip(query, 0, 1, LOADED));
        }
    }
    commit_copies();
  };
  k_tile.load_async(k.keys(work), work.tile * TILE_K);
  v_tile.load_async(v.keys(work), work.tile * TILE_K);
  start_loading(0);

  Fragment<WIDTH> key_gradient[1], value_gradient[1];
  key_gradient[0].clear();
  value_gradient[0].clear();

  for (int index = 0; index < iters; index++) {
    wait_for_copies<0>();
    __syncthreads();
    start_loading(index + 1);
    const Iteration iter = find_iter(shape, work, index);
    const int buffer = index % 2;

    Fragment<TILE_Q> p[1], ds[1];
    multiply_transposed(p, RowsOf<Keys>{k_tile, own_row}, q_tiles.buffer(buffer));
#if SOFTCAP
    multiply_transposed(ds, RowsOf<Keys>{v_tile, own_row}, do_tiles.buffer(buffer));
    ds[0].each([&](float& dp, int, int query) { dp -= statistics[buffer][1][query]; });
    cap_scores(p[0], ds[0], shape);
    recompute_probabilities(p[0], statistics[buffer][0], shape, work, iter, first_key());
    ds[0].each_with(p[0], [](float& x, float probability) { x *= probability; });
#else
    recompute_probabilities(p[0], statistics[buffer][0], shape, work, iter, first_key());
    multiply_transposed(ds, RowsOf<Keys>{v_tile, own_row}, do_tiles.buffer(buffer));
    softmax_gradient(ds[0], p[0], statistics[buffer][1]);
#endif

    Operand<TILE_Q> p_rounded, ds_rounded;
    round_to_operand(p_rounded, p[0]);
    round_to_operand(ds_rounded, ds[0]);
    ds_tile.write(own_row, ds_rounded);
    multiply_add<TILE_Q>(value_gradient, InRegisters<TILE_Q>{&p_rounded},
                         do_tiles.buffer(buffer), 0, column);
    multiply_add<TILE_Q>(key_gradient, InRegisters<TILE_Q>{&ds_rounded},
                         q_tiles.buffer(buffer), 0, column);
    __syncthreads();  // all of dS is in shared memory

    const int dq_row = warp() % DQ_ROW_WARPS * 16;
    const int dq_column = column + warp() / DQ_ROW_WARPS * DQ_WIDTH;
    Fragment<DQ_WIDTH> dq[1];
    dq[0].clear();
    multiply_add<TILE_K>(dq, ColumnsOf<Pooled>{ds_tile, dq_row}, k_tile, 0, dq_column);
    add_atomically(dq_sum.queries(work, iter.head), iter.tile * TILE_Q + dq_row, dq_column, dq[0]);
  }

  wait_for_copies<0>();  // a work tile with no iterations has not yet waited for K and V
  key_gradient[0].scale(shape.scale, shape.scale);
  store(dk.keys(work, work.split), first_key(), column, key_gradient[0]);
  store(dv.keys(work, work.split), first_key(), column, value_gradient[0]);
}
