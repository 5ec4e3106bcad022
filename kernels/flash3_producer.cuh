// The shared memory of flash3.cu, and the producer's jobs that fill it and take O away.
#pragma once
#include "flash3_pages.cuh"
#include "persistent.cuh"

constexpr int BYTES = FP8 ? 1 : 2;
using Input = MappedTensor<BYTES>;
#if PAGE_SIZE
template <int COLUMNS> using KvInput = PagedInput<COLUMNS>;
#else
template <int COLUMNS> using KvInput = MappedTensor<BYTES, COLUMNS>;
#endif
using KeyInput = KvInput<HEAD_DIM>;
using ValueInput = KvInput<LATENT ? HEAD_DIM : V_TRANSPOSED ? TILE_K : VALUE_DIM>;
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
using Values = Panels<V_TRANSPOSED ? D_V : TILE_K, V_TRANSPOSED ? TILE_K : D_V * BYTES>;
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
  Barrier transposed[STAGES];
#endif
  Ring<1> o_ring;
  Ring<Q_STAGES> q_ring;
  Ring<STAGES, EVERY_LANE> k_ring;
  Ring<STAGES> v_ring;
  Iteration iter[STAGES];  // travels with K
  WorkQueue queue;

  DEVICE void init(const Shape& shape) {
    queue.init(shape, CONSUMER_WARPS + MOVING_WARPS);
    if (sets_up(0)) q_ring.init(1, CONSUMER_WARPS), k_ring.init(PAGED ? 33 : 1, CONSUMER_WARPS);
    if (sets_up(1)) o_ring.init(CONSUMER_WARPS, 1), v_ring.init(PAGED ? 32 : 1, CONSUMER_WARPS);
    UNROLL for (Queries& tile : q) tile.clear_padding();
    UNROLL for (Keys& tile : k) tile.clear_padding();
    if (threadIdx.x < WARPGROUP) return;
    const u32 thread = threadIdx.x - WARPGROUP;
    // A NaN in a row that is left over would slow its warp down.
    for (u32 i = thread; int(i) < 8 * (ROWS % HEADS_PER_TILE); i += CONSUMERS * WARPGROUP)
      UNROLL for (int panel = 1; panel <= Q_STAGES * Queries::COUNT; panel++)
        reinterpret_cast<int4*>(q)[panel * ROWS * 8 - 1 - i] = {};
#if FP8
    if (thread < sizeof quarters / 8)  // 0x28 is 1/4 in e4m3
      reinterpret_cast<u64*>(&quarters)[thread] = 0x2828282828282828;
    if (thread == 0)
      for (Barrier& one : transposed) one.init(4);
#endif
  }
};

// All blocks ask for their first tiles at once, and then wait for the card's bandwidth. V is needed
// last, so its warp holds back until the first consumer has seen Q arrive.
DEVICE void wait_for_first_queries() { wait_at(5, WARPGROUP + 32); }
DEVICE void report_first_queries(Storage& shared) {
  shared.q_ring.wait(0);
  arrive_at(5, WARPGROUP + 32);
}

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
      const auto values = V_TRANSPOSED ? v.transposed_keys(work, first_key) : v.keys(work);
      values.load(shared.v[item % STAGES], shared.v_ring.claim(item), V_TRANSPOSED ? 0 : first_key);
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
  if (job == 1) wait_for_first_queries(), load_values(shared, shape, v);
#endif
#if PAGE_SIZE
  if (job == 2) load_pages(shared.queue, shape, shared.k_ring, shared.k, k, true);
#endif
#if STORES_BY_TMA
  if (job == 3) store_outputs(shared, out);
#endif
}
