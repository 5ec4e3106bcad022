// The shared memory of flash3.cu, and the producer's jobs that fill it and take O away.
#pragma once
#include "flash3_pages.cuh"
#include "persistent.cuh"

constexpr int BYTES = FP8 ? 1 : 2;
using Input = MappedTensor<BYTES>;
#if PAGE_SIZE
using KeyInput = PagedInput<HEAD_DIM>;
using ValueInput = PagedInput<VALUE_DIM>;
#else
using KeyInput = Input;
using ValueInput = MappedTensor<BYTES, VALUE_DIM>;
#endif
#if STORES_BY_TMA
using Result = MappedTensor<2, VALUE_DIM>;
#else
using Result = Output;
#endif
// The warps that work beside the leading thread: one for V, one for a paged K, and one for O.
constexpr int MOVING_WARPS = !LATENT + PAGED + STORES_BY_TMA;

// The rows of a query tile are TILE_Q queries of each packed head in turn. A few may be left over.
// A consumer has 64 of them, and at most 256 columns of O.
constexpr int COLUMN_GROUPS = (D_V + 255) / 256, OWN_COLUMNS = D_V / COLUMN_GROUPS;
constexpr int ROWS = 64 * CONSUMERS / COLUMN_GROUPS;
using Queries = Panels<ROWS, D * BYTES>;
using Keys = Panels<TILE_K, D * BYTES>;
using Values = Panels<FP8 ? D_V : TILE_K, FP8 ? TILE_K : D_V * BYTES>;  // in fp8, transposed
constexpr int KV_STAGE_BYTES = sizeof(Keys) + (LATENT ? 0 : sizeof(Values));
using Handover = uint4[TILE_K / 16 + 1][COLUMN_GROUPS > 1 ? WARPGROUP : 1];  // see latent.cu
using Outputs = Panels<ROWS, 2 * D_V>;
using Quarters = Panels<8, 128>;  // P times these gives each lane of a quad its share of the sum
constexpr int OTHER_BYTES = 1024 + (COLUMN_GROUPS > 1) * sizeof(Handover) +
                            STORES_BY_TMA * sizeof(Outputs) + FP8 * sizeof(Quarters);
constexpr int Q_STAGES = (SHARED_BYTES - STAGES * KV_STAGE_BYTES - OTHER_BYTES) / sizeof(Queries);

struct Storage {
  Queries q[Q_STAGES];
  Keys k[STAGES];
#if LATENT
  Handover handover;
#else
  Values v[STAGES];
#endif
#if STORES_BY_TMA
  Outputs o;
#endif
#if FP8
  Quarters quarters;
#endif
  Ring<1> o_ring;
  Ring<Q_STAGES> q_ring;
  Ring<STAGES, EVERY_LANE> k_ring;
  Ring<STAGES> v_ring;
  Iteration iter[STAGES];  // travels with K
  WorkQueue queue;

  DEVICE void init() {
    if (ROWS % HEADS_PER_TILE)  // a NaN in a row that is left over would slow its warp down
      for (int i = threadIdx.x; i < sizeof q / 16; i += THREADS) reinterpret_cast<int4*>(q)[i] = {};
#if FP8
    if (threadIdx.x < sizeof quarters / 8)  // 0x28 is 1/4 in e4m3
      reinterpret_cast<u64*>(&quarters)[threadIdx.x] = 0x2828282828282828;
#endif
    if (threadIdx.x > 0) return;
    o_ring.init(CONSUMER_WARPS, 1);
    q_ring.init(1, CONSUMER_WARPS);
    k_ring.init(PAGED ? 33 : 1, CONSUMER_WARPS), v_ring.init(PAGED ? 32 : 1, CONSUMER_WARPS);
    queue.init(CONSUMER_WARPS + MOVING_WARPS);
  }
};

DEVICE void load_queries_and_keys(Storage& shared, const Shape& shape, const Input& q,
                                  const KeyInput& k) {
  u32 item = 0;
  shared.queue.lead(shape, [&](const WorkTile& work, u32 round) {
    auto load_keys = [&](int iter) {
      const Iteration here = find_iter(shape, work, iter);
      Barrier& full = shared.k_ring.claim(item);
      shared.iter[item % STAGES] = here;
#if PAGE_SIZE
      full.arrive();  // load_pages brings the keys
#else
      k.keys(work).load(shared.k[item % STAGES], full, here.tile * TILE_K);
#endif
      item++;
    };
    q.acquire(work);
#if !PAGE_SIZE
    k.acquire(work);
#endif
    // Tiles are asked for in the order in which their slots come free.
    const bool keys_first = Q_STAGES == 1 && work.iters > 0;
    if (keys_first) load_keys(0);
    Barrier& full = shared.q_ring.claim(round);
    q.queries(work).load<HEADS_PER_TILE>(shared.q[round % Q_STAGES], full, work.tile * TILE_Q);
    NO_UNROLL for (int iter = keys_first; iter < work.iters; iter++) load_keys(iter);
  });
}

template <class R, class P, class I>
DEVICE void load_pages(WorkQueue& queue, const Shape& shape, R& ring, P* tiles, const I& input,
                       bool counted) {
  u32 item = 0;
  queue.follow([&](const WorkTile& work, u32) {
    Pages next;
    next.load(shape, work, 0, counted);
    NO_UNROLL for (int iter = 0; iter < work.iters; iter++, item++) {
      const Pages pages = next;
      next.load(shape, work, iter + 1, counted);
      input.load(tiles[item % STAGES], ring.claim(item), pages, work);
    }
  });
  commit_copies(), wait_for_copies<0>();
}

#if PAGE_SIZE && !LATENT
DEVICE void load_values(Storage& shared, const Shape& shape, const ValueInput& v) {
  load_pages(shared.queue, shape, shared.v_ring, shared.v, v, false);
}
#elif !LATENT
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
#endif

#if STORES_BY_TMA
DEVICE void store_outputs(Storage& shared, const Result& out) {
  shared.queue.follow([&](const WorkTile& work, u32 round) {
    if (!elected()) return;
    out.acquire(work);
    shared.o_ring.wait(round);
    out.queries(work).store<HEADS_PER_TILE>(shared.o, work.tile * TILE_Q);
    wait_for_stores();
    shared.o_ring.empty[0].arrive();
  });
}
#endif

DEVICE void produce(Storage& shared, const Shape& shape, const Input& q, const KeyInput& k,
                    const ValueInput& v, const Result& out, int job) {
  if (job == 0 && elected()) load_queries_and_keys(shared, shape, q, k);
#if !LATENT
  if (job == 1) load_values(shared, shape, v);
#endif
#if PAGE_SIZE
  if (job == 2) load_pages(shared.queue, shape, shared.k_ring, shared.k, k, true);
#endif
#if STORES_BY_TMA
  if (job == 3) store_outputs(shared, out);
#endif
}
