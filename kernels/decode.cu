// Decode: a few queries over a long KV cache. The time is that of reading the cache, so the aims
// are to read it once, and to keep loads in flight on every SM.
//
// The query heads that share a KV head are packed into the rows of one tile. That is still too
// few rows to give each warp its own, so the warps share out the keys, and merge at the end.
#include "fp8_cache.cuh"
#include "kv_buffers.cuh"
#include "softmax.cuh"
#if JOINED
#include "cluster.cuh"
#endif

constexpr int PACKED_ROWS = TILE_Q * HEADS_PER_TILE;
constexpr int ROW_WARPS = (PACKED_ROWS + 15) / 16, ROWS = 16 * ROW_WARPS;
// A latent O is too wide for one warp's registers. Two then compute the same scores.
constexpr int COLUMN_WARPS = (D_V + 255) / 256, COLUMNS = D_V / COLUMN_WARPS;  // for each warp
constexpr int KEY_WARPS = THREADS / 32 / ROW_WARPS / COLUMN_WARPS, KEYS = TILE_K / KEY_WARPS;
constexpr int PITCH = D_V + 8;  // floats in a row of a warp's result: O, then its log-sum-exp

DEVICE int head_of(int row) { return row % HEADS_PER_TILE; }
DEVICE int query_of(const WorkTile& work, int row) {
  return row < PACKED_ROWS ? work.tile * TILE_Q + row / HEADS_PER_TILE : work.n;
}

// Merges the warps' results as parts.cuh merges those of blocks, two columns to a thread. It calls
// store(row, column, pair) and store_log_sum(row, log_sum).
template <class F, class G>
DEVICE void merge_warps(const float* results, F store, G store_log_sum) {
  for (int i = threadIdx.x; i < PACKED_ROWS * D_V / 2; i += THREADS) {
    const int row = i / (D_V / 2), column = i % (D_V / 2) * 2;
    auto of_warp = [&](int w) { return results + (w * ROWS + row) * PITCH; };
    float largest = MINUS_INFINITY, sum = 0.f;
    UNROLL for (int w = 0; w < KEY_WARPS; w++) largest = fmaxf(largest, of_warp(w)[D_V]);
    float2 o = {};
    UNROLL for (int w = 0; w < KEY_WARPS; w++) {
      const float weight = exp2_fast(of_warp(w)[D_V] - or_zero(largest));
      o = {o.x + weight * of_warp(w)[column], o.y + weight * of_warp(w)[column + 1]};
      sum += weight;
    }
    const float factor = sum > 0.f ? __fdividef(1.f, sum) : 0.f;
    store(row, column, pack(o.x * factor, o.y * factor));
    if (column == 0) store_log_sum(row, or_zero(largest) + __log2f(sum));
  }
}

#if JOINED
DEVICE void store_results(float* results, const Shape& shape, const WorkTile& work,
                          const Output& out, const LogSums& lse) {
  auto& inbox = *reinterpret_cast<Inbox<PACKED_ROWS>*>(results + KEY_WARPS * ROWS * PITCH);
  auto part = [&](int row) { return inbox.part(shape, work, row, query_of(work, row)); };
  inbox.open(work, threadIdx.x);
  __syncthreads();
  inbox.wait_for_cluster();
  merge_warps(
      results, [&](int row, int column, u32 pair) { part(row).store(0, column, pair); },
      [&](int row, float log_sum) { part(row).store_log_sum(log_sum); });
  inbox.merge<THREADS>(shape, work, out, lse, threadIdx.x,
                       [&](int row) { return RowOfO{head_of(row), query_of(work, row)}; });
}
#else
DEVICE void store_results(float* results, const Shape&, const WorkTile& work, const Output& out,
                          const LogSums& lse) {
  __syncthreads();
  merge_warps(
      results,
      [&](int row, int column, u32 pair) {
        out.results(work, head_of(row), work.split).store(query_of(work, row), column, pair);
      },
      [&](int row, float log_sum) {
        if (STORES_LSE)
          lse.results(work, head_of(row), work.split).store(query_of(work, row), 0, log_sum);
      });
}
#endif

KERNEL decode(const Shape shape, const Tensor<> q, const KeyInput k, const ValueInput v,
              const Output out, const LogSums lse) {
  const WorkTile work = begin_work(shape);
  const Tile<ROWS, D> q_tile{shared_address(shared_memory)};
  KvBuffers buffers(shape, work, q_tile.end());
  const int own_row = warp() % ROW_WARPS * 16, key_warp = warp() / ROW_WARPS % KEY_WARPS;
  const int own_key = key_warp * KEYS;
  const int own_column = COLUMN_WARPS > 1 ? warp() / ROW_WARPS / KEY_WARPS * COLUMNS : 0;

  for (int i = threadIdx.x; i < ROWS * D / 8; i += THREADS) {
    const int row = i / (D / 8), chunk = i % (D / 8), query = query_of(work, row);
    const Matrix<2> queries = q.queries(work, head_of(row));
    const int elements = queries.clip(query, 8 * chunk, 8, LOADED);
    copy_async(q_tile.at(0, 0, row, chunk), queries.at(query, 8 * chunk), 2 * elements);
  }
  for (int iter = 0; iter < STAGES - 1; iter++) buffers.start_loading(k, v, iter);

  Fragment<COLUMNS> o[1];
  OnlineSoftmax softmax;
  const int upper = own_row + quad(), lower = upper + 8;
  const Rows rows = {{query_of(work, upper), query_of(work, lower)},
                     {head_of(upper), head_of(lower)}};
  o[0].clear();
  if (own_key == 0) softmax.start(shape, work, rows);

  for (int iter = 0; iter < work.iters; iter++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    buffers.start_loading(k, v, iter + STAGES - 1);

    Fragment<KEYS> s[1];
    Operand<KEYS> p;
    multiply_transposed(s, RowsOf<Tile<ROWS, D>>{q_tile, own_row}, buffers.keys(iter), own_key);
    const Iteration here = find_iter(shape, work, iter);
    change_scores(s[0], shape, work, here, rows, Pattern(shape, work, here, rows), own_key);
    softmax.absorb(s[0], shape.scale_log2);
    softmax.rescale(o[0]);
    round_to_operand(p, s[0]);
    multiply_add<KEYS>(o, InRegisters<KEYS>{&p}, buffers.values(iter), own_key, own_column);
  }

  // The tiles are done with, and their room takes each warp's result.
  wait_for_copies<0>();
  __syncthreads();
  float* results = reinterpret_cast<float*>(shared_memory);
  float* own = results + (key_warp * ROWS + own_row + quad()) * PITCH;
  softmax.finish(o[0], SPLIT ? 1.f : shape.value_scale);
  o[0].each([&](float& value, int half, int column) {
    own[8 * half * PITCH + own_column + (KV_BYTES == 1 ? unscrambled(column) : column)] = value;
  });
  if (lane_in_quad() == 0 && own_column == 0)
    UNROLL for (int half = 0; half < 2; half++) own[8 * half * PITCH + D_V] = softmax.largest[half];
  store_results(results, shape, work, out, lse);
}
