// The shared memory of flash3.cu, and the two threads that keep it filled.
#pragma once
#include "persistent.cuh"

constexpr int BYTES = FP8 ? 1 : 2;
using Input = MappedTensor<BYTES>;
using ValueInput = MappedTensor<BYTES, VALUE_DIM>;

// The rows of a query tile are TILE_Q queries of each packed head in turn. A few may be left over.
constexpr int ROWS = 64 * CONSUMERS;
using Queries = Panels<ROWS, D * BYTES>;
using Keys = Panels<TILE_K, D * BYTES>;
using Values = Panels<FP8 ? D_V : TILE_K, FP8 ? TILE_K : D_V * BYTES>;  // in fp8, transposed
constexpr int Q_STAGES =
    (SHARED_BYTES - STAGES * (sizeof(Keys) + sizeof(Values)) - 1024) / sizeof(Queries);

struct Storage {
  Queries q[Q_STAGES];
  Keys k[STAGES];
  Values v[STAGES];
  Ring<Q_STAGES> q_ring;
  Ring<STAGES, EVERY_LANE> k_ring;
  Ring<STAGES> v_ring;
  Iteration iter[STAGES];  // travels with K
  WorkQueue queue;

  DEVICE void init() {
    if (ROWS % HEADS_PER_TILE)  // a NaN in a row that is left over would slow its warp down
      for (int i = threadIdx.x; i < sizeof q / 16; i += THREADS) reinterpret_cast<int4*>(q)[i] = {};
    if (threadIdx.x > 0) return;
    q_ring.init(1, CONSUMER_WARPS), k_ring.init(1, CONSUMER_WARPS), v_ring.init(1, CONSUMER_WARPS);
    queue.init(CONSUMER_WARPS + 1);
  }
};

DEVICE void load_queries_and_keys(Storage& shared, const Shape& shape, const Input& q,
                                  const Input& k) {
  u32 item = 0;
  shared.queue.lead(shape, [&](const WorkTile& work, u32 round) {
    auto load_keys = [&](int iter) {
      const Iteration here = find_iter(shape, work, iter);
      Barrier& full = shared.k_ring.claim(item);
      shared.iter[item % STAGES] = here;
      k.keys(work).load(shared.k[item++ % STAGES], full, here.tile * TILE_K);
    };
    q.acquire(work), k.acquire(work);
    // Tiles are asked for in the order in which their slots come free.
    const bool keys_first = Q_STAGES == 1 && work.iters > 0;
    if (keys_first) load_keys(0);
    Barrier& full = shared.q_ring.claim(round);
    q.queries(work).load<HEADS_PER_TILE>(shared.q[round % Q_STAGES], full, work.tile * TILE_Q);
    NO_UNROLL for (int iter = keys_first; iter < work.iters; iter++) load_keys(iter);
  });
}

DEVICE void load_values(Storage& shared, const Shape& shape, const ValueInput& v) {
  u32 item = 0;
  shared.queue.follow([&](const WorkTile& work, u32) {
    if (!elected()) return;
    v.acquire(work);
    NO_UNROLL for (int iter = 0; iter < work.iters; iter++, item++) {
      const int first_key = find_iter(shape, work, iter).tile * TILE_K;
      auto& tile = shared.v[item % STAGES];
      Barrier& full = shared.v_ring.claim(item);
      if (FP8) v.view(work, work.kv_head, HEAD_DIM, work.n_kv).load(tile, full, 0, first_key);
      else v.keys(work).load(tile, full, first_key);
    }
  });
}
