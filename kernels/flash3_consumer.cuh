// One of flash3.cu's consumer warpgroups during a work tile: where it is, and its moves.
#pragma once
#include "flash3_producer.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"
#if JOINED
#include "cluster.cuh"
#endif

// The consumers start their GEMMs in turn, passing a token round on numbered barriers. Two that
// started together would stay in step, and leave the tensor cores idle during both softmaxes.
DEVICE void wait_for_turn(int index) {
  if (CONSUMERS > 1) wait_at(1 + index, 2 * WARPGROUP);
}
DEVICE void pass_turn(int index) {
  if (CONSUMERS > 1) arrive_at(index + 1 < CONSUMERS ? 2 + index : 1, 2 * WARPGROUP);
}

struct Consumer {
  Storage& shared;
  const Shape& shape;
  const WorkTile& work;
  int index;      // among the consumers
  u32 round;      // work tiles so far
  u32& item;      // iterations so far, over all work tiles
  int remaining;  // iterations of this work tile

  DEVICE int first_row() const { return index / COLUMN_GROUPS * 64; }
  DEVICE int first_column() const { return index % COLUMN_GROUPS * OWN_COLUMNS; }

  // Of this lane's upper or lower row.
  DEVICE int row(int half) const { return first_row() + 16 * warp_in_group() + quad() + 8 * half; }
  DEVICE int head(int half) const { return HEADS_PER_TILE > 1 ? row(half) / TILE_Q : 0; }
  DEVICE int query(int half) const {
    if (head(half) >= HEADS_PER_TILE) return work.n;
    return work.tile * TILE_Q + row(half) - head(half) * TILE_Q;
  }
  DEVICE Rows rows() const { return {{query(0), query(1)}, {head(0), head(1)}}; }

  struct Scores { Iteration here; Pattern pattern; };  // what is known of those under way

  DEVICE Scores start_scores(Fragment<TILE_K>& s) const {
    const Iteration here = shared.iter[item % STAGES];
    const auto queries = k_major_desc(shared.q[round % Q_STAGES], first_row());
    if (PAGED) publish_shared();  // the tensor cores are to read what threads, not TMA, copied
    start_gemm<D * BYTES / 32>(s, queries, k_major_desc(shared.k[item % STAGES]));
    return {here, Pattern(shape, work, here, rows())};
  }

  // Once the scores are in, K's slot is free, and after the work tile's last iteration so is Q's.
  DEVICE void accept_scores(Fragment<TILE_K>& s, const Scores& started) {
    if (!LATENT) shared.k_ring.release(item);
    if (--remaining == 0) shared.q_ring.release(round);
    change_scores(s, shape, work, started.here, rows(), started.pattern);
  }

#if JOINED
  DEVICE void store_result(Fragment<OWN_COLUMNS>& o, OnlineSoftmax& softmax, const Result& out,
                           const LogSums& lse) const {
    auto& inbox = reinterpret_cast<Inbox<TILE_Q * HEADS_PER_TILE>&>(shared);
    static_assert(sizeof inbox <= sizeof shared.q + STAGES * KV_STAGE_BYTES, "it takes their room");
    const int thread = threadIdx.x - WARPGROUP;
    wait_at(4, CONSUMERS * WARPGROUP);
    inbox.open(shape, work, thread);
    softmax.finish(o);
    inbox.wait_for_cluster();
    inbox.send(shape, work, row(0), rows(), first_column(), o, softmax);
    inbox.merge<CONSUMERS * WARPGROUP>(shape, work, out, lse, thread, [&](int row) {
      return RowOfO{row / TILE_Q, work.tile * TILE_Q + row % TILE_Q};
    });
  }
#else
  DEVICE void store_result(Fragment<OWN_COLUMNS>& o, OnlineSoftmax& softmax, const Result& out,
                           const LogSums& lse) const {
    softmax.finish(o, SPLIT ? 1.f : shape.value_scale);
#if STORES_BY_TMA  // so the consumer need not wait for L2 to take them
    Operand<D_V> rounded;
    round_to_operand(rounded, o);
    Barrier& full = shared.o_ring.claim(round);
    store_operand(shared.o, first_row() + 16 * warp_in_group(), rounded);
    publish_shared();
    full.arrive_as_warp();
#else
    UNROLL for (int half = 0; half < 2; half++)
      store_row(out.results(work, head(half), work.split), query(half), first_column(), o, half);
#endif
    UNROLL for (int half = 0; half < 2; half++)
      if (STORES_LSE && lane_in_quad() == 0 && first_column() == 0)
        lse.results(work, head(half), work.split).store(query(half), 0, softmax.largest[half]);
  }
#endif
};

// The kernel's main loop. It gathers the output of a work tile of at least one iteration.
DEVICE void attend(Consumer& me, Fragment<OWN_COLUMNS>& o, OnlineSoftmax& softmax);

DEVICE void consume(Storage& shared, const Shape& shape, const Result& out, const LogSums& lse,
                    int index) {
  u32 item = 0;
  if (index == CONSUMERS - 1) pass_turn(index);
  if (index == 0 && !LATENT) report_first_queries(shared);
  shared.queue.follow([&](const WorkTile& work, u32 round) {
    Consumer me{shared, shape, work, index, round, item, work.iters};
    Fragment<OWN_COLUMNS> o;
    OnlineSoftmax softmax;
    o.clear();
    softmax.start(shape, work, me.rows());
    shared.q_ring.wait(round);
    if (me.remaining > 0) attend(me, o, softmax);
    else shared.q_ring.release(round);
    me.store_result(o, softmax, out, lse);
  });
  if (index == 0) wait_for_turn(index);  // takes the token back
}

DEVICE void run_block(const Shape& shape, const Input& q, const KeyInput& k, const ValueInput& v,
                      const Result& out, const LogSums& lse) {
  Storage& shared = shared_as<Storage>();
  shared.init(shape);
  take_roles<PAGED ? 56 : CONSUMERS == 3 ? 32 : 24>(
      [&](int job) { produce(shared, shape, q, k, v, out, job); },
      [&](int index) { consume(shared, shape, out, lse, index); });
}
