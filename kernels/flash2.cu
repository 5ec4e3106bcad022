// FlashAttention-2's order: a block keeps TILE_Q queries, and streams K and V past them.
//
// Each warp owns some of the queries from start to end. Their scores, statistics and output stay
// in its registers, so warps share nothing but the tiles of K and V. While they work on one pair
// of tiles, the next pair is on its way into a second buffer.
#include "kv_buffers.cuh"
#include "softmax.cuh"
#if JOINED
#include "cluster.cuh"
#endif

constexpr int M = TILE_Q / (THREADS / 32) / 16;  // fragments of 16 queries for each warp
// Late in a long row, most tiles raise no maximum. Asking costs more than it saves, except where
// the registers are full: there the branch also keeps the compiler from spilling.
constexpr bool SKIPS_RESCALING = M == 2 && D_V == 128;

KERNEL flash2(const Shape shape, const Tensor<> q, const KeyInput k, const ValueInput v,
              const Output out, const LogSums lse) {
  const WorkTile& work = begin_shared_work(shape);
  const Tile<TILE_Q, D> q_tile{shared_address(shared_memory)};
  KvBuffers buffers(shape, work, q_tile.end());
  const int own_row = 16 * M * warp();
  auto first_query = [&](int fragment) { return work.tile * TILE_Q + own_row + 16 * fragment; };

  q_tile.load_async(q.queries(work), work.tile * TILE_Q);
  buffers.start_loading(k, v, 0);

  Fragment<D_V> o[M];
  OnlineSoftmax softmax[M];
  UNROLL for (int i = 0; i < M; i++)
    o[i].clear(), softmax[i].start(shape, work, rows_from(first_query(i)));

  for (int iter = 0; iter < work.iters; iter++) {
    if (WITHOUT_DOUBLE_BUFFERING && iter > 0) buffers.start_loading(k, v, iter);  // an ablation
    wait_for_copies<0>();
    __syncthreads();  // these tiles have arrived, and nobody still reads the ones before
    if (!WITHOUT_DOUBLE_BUFFERING) buffers.start_loading(k, v, iter + 1);

    Fragment<TILE_K> s[M];
    multiply_transposed(s, RowsOf<Tile<TILE_Q, D>>{q_tile, own_row}, buffers.keys(iter));

    const Iteration here = find_iter(shape, work, iter);
    UNROLL for (int i = 0; i < M; i++) {
      const Rows rows = rows_from(first_query(i));
      change_scores(s[i], shape, work, here, rows, Pattern(shape, work, here, rows));
    }

    Operand<TILE_K> p[M];
    UNROLL for (int i = 0; i < M; i++) {
      softmax[i].absorb(s[i], shape.scale_log2);
      if (!SKIPS_RESCALING || softmax[i].raised_any()) softmax[i].rescale(o[i]);
      round_to_operand(p[i], s[i]);
    }
    multiply_add<TILE_K>(o, InRegisters<TILE_K>{p}, buffers.values(iter));
  }

  wait_for_copies<0>();  // a work tile with no iterations has not yet waited for Q
#if JOINED
  auto& inbox = *reinterpret_cast<Inbox<TILE_Q>*>(shared_memory);
  __syncthreads();
  inbox.open(shape, work, threadIdx.x);
  UNROLL for (int i = 0; i < M; i++) softmax[i].finish(o[i]);
  inbox.wait_for_cluster();
  UNROLL for (int i = 0, row = own_row + quad(); i < M; i++, row += 16)
    inbox.send(shape, work, row, rows_from(first_query(i)), 0, o[i], softmax[i]);
  inbox.merge<THREADS>(shape, work, out, lse, threadIdx.x,
                       [&](int row) { return RowOfO{0, work.tile * TILE_Q + row}; });
#else
  UNROLL for (int i = 0; i < M; i++)
    store_result(o[i], softmax[i], shape, work, first_query(i), out, lse);
#endif
}
