// Decode: a few queries over a long KV cache. The time is that of reading the cache, so the aims
// are to read it once, and to keep loads in flight on every SM.
//
// The query heads that share a KV head are packed into the rows of one tile. That is still too
// few rows to give each warp its own, so the warps share out the keys, and merge at the end.
#include "fp8_cache.cuh"
#include "kv_buffers.cuh"
#include "parts.cuh"
#include "softmax.cuh"
#if JOINED
#include "cluster.cuh"
#endif

constexpr int PACKED_ROWS = TILE_Q * HEADS_PER_TILE;
constexpr int ROW_WARPS = (PACKED_ROWS + 15) / 16, ROWS = 16 * ROW_WARPS;
// A latent O is too wide for one warp's registers. Two then compute the same scores.
constexpr int COLUMN_WARPS = (D_V + 255) / 256, COLUMNS = D_V / COLUMN_WARPS;  // for each warp
constexpr int KEY_WARPS = THREADS / 32 / ROW_WARPS / COLUMN_WARPS, KEYS = TILE_K / KEY_WARPS;

DEVICE int head_of(u32 row) { return row % HEADS_PER_TILE; }
DEVICE int query_of(const WorkTile& work, u32 row) {
  return row < PACKED_ROWS ? work.tile * TILE_Q + row / HEADS_PER_TILE : work.n;
}

// What each warp has gathered for each row. It takes the room of tiles that are done with.
struct Results {
  struct alignas(16) Row { float o[D_V], largest, sum, padding[6]; };
  Row rows[KEY_WARPS][PACKED_ROWS];
#if JOINED
  Inbox<PACKED_ROWS> inbox;
#endif

  DEVICE void leave(int key_warp, int first_row, int first_column, Fragment<COLUMNS>& o,
                    const OnlineSoftmax& softmax) {
    UNROLL for (int half = 0; half < (PACKED_ROWS > 8 ? 2 : 1); half++) {
      const float sum = sum_over<4>(softmax.sum[half]);
      if (first_row + quad() + 8 * half >= PACKED_ROWS) continue;
      Row& row = rows[key_warp][first_row + quad() + 8 * half];
      o.each([&](float& value, int own, int column) {
        if (KV_BYTES == 1) column = unscrambled(column);
        if (own == half) row.o[first_column + column] = value;
      });
      if (lane_in_quad() == 0 && first_column == 0)
        row.largest = softmax.largest[half], row.sum = sum;
    }
  }

  // Merges the warps' results, four columns to a thread, and calls store(row, column, total).
  template <class F>
  DEVICE void merge(F store) const {
    _Pragma("unroll 2") for (int first = 0; first < PACKED_ROWS * D_V / 4; first += THREADS) {
      const u32 row = (first + threadIdx.x) / (D_V / 4), piece = (first + threadIdx.x) % (D_V / 4);
      if (row >= PACKED_ROWS) break;
      Total<2> total = {MINUS_INFINITY};
      UNROLL for (auto& of_warp : rows) total.largest = fmaxf(total.largest, of_warp[row].largest);
      UNROLL for (auto& of_warp : rows) {
        const float4 x = reinterpret_cast<const float4*>(of_warp[row].o)[piece];
        total.add(of_warp[row].largest, of_warp[row].sum,
                  [&](int pair) { return pair ? float2{x.z, x.w} : float2{x.x, x.y}; });
      }
      store(row, 4 * piece, total);
    }
  }

  DEVICE void store(const Shape& shape, const WorkTile& work, const Output& out,
                    const LogSums& lse) {
#if JOINED
    inbox.wait_for_cluster();
    merge([&](int row, int column, const Total<2>& total) {
      const RemotePart part = inbox.part(shape, work, row, query_of(work, row));
      part.store(0, column, total.output(1.f));
      if (column == 0) part.store_log_sum(total.log_sum());
    });
    inbox.merge<THREADS>(shape, work, out, lse, threadIdx.x,
                         [&](int row) { return RowOfO{head_of(row), query_of(work, row)}; });
#else
    merge([&](int row, int column, const Total<2>& total) {
      total.store(SPLIT ? 1.f : shape.value_scale, out.results(work, head_of(row), work.split),
                  lse.results(work, head_of(row), work.split), query_of(work, row), column);
    });
#endif
  }
};
static_assert(sizeof(Results) <= SHARED_BYTES, "the schedule allows too little");

// The tile's other rows hold whatever was there. They reach no result.
DEVICE void load_queries(const Tile<ROWS, D>& tile, const Tensor<>& q, const WorkTile& work) {
  NO_UNROLL for (u32 i = threadIdx.x; i < PACKED_ROWS * D / 8; i += THREADS) {
    const u32 row = i / (D / 8), chunk = i % (D / 8), query = query_of(work, row);
    const Matrix<2> queries = q.queries(work, head_of(row));
    const int elements = queries.clip(query, 8 * chunk, 8, LOADED);
    copy_async(tile.at(0, 0, row, chunk), queries.at(query, 8 * chunk), 2 * elements);
  }
}

KERNEL decode(const Shape shape, const Tensor<> q, const KeyInput k, const ValueInput v,
              const Output out, const LogSums lse) {
  __builtin_assume(threadIdx.x < THREADS);
  const WorkTile work = begin_work(shape);
  const Tile<ROWS, D> q_tile{shared_address(shared_memory)};
  KvBuffers buffers(shape, work, q_tile.end());
  const int own_row = warp() % ROW_WARPS * 16, key_warp = warp() / ROW_WARPS % KEY_WARPS;
  const int own_key = key_warp * KEYS;
  const int own_column = COLUMN_WARPS > 1 ? warp() / ROW_WARPS / KEY_WARPS * COLUMNS : 0;

  load_queries(q_tile, q, work);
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

  wait_for_copies<0>();
  __syncthreads();
  Results& results = *reinterpret_cast<Results*>(shared_memory);
#if JOINED
  results.inbox.open(shape, work, threadIdx.x);
#endif
  results.leave(key_warp, own_row, own_column, o[0], softmax);
  __syncthreads();
  results.store(shape, work, out, lse);
}
