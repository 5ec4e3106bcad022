// The work of backward.cu on Hopper, for d up to 128. Each of two consumer warpgroups owns 64 keys
// and their rows of dK and dV.
//
// dQ sums over both consumers' keys, so they pool dS in shared memory, and each computes a 64 x 64
// piece of dQ from it. They do so one iteration late: then neither waits for the other, and one
// multiplies while the other takes exponentials. TMA adds the pieces into global memory.
#include "backward_producer.cuh"
#include "wgmma.cuh"

static_assert(TILE_K == 128 && TILE_Q == (D <= 64 ? 128 : 64), "two pieces must cover dQ");

// Shared memory's bandwidth sets the pace, so where registers allow, they hold some of V's columns.
constexpr int HELD = SOFTCAP || RANGES || D < 64 ? 0 : D < 128 ? D : 64;
// Whether the sums start from what has to be subtracted: S - log-sum-exp, and dP - delta. A cap
// comes between S and the log-sum-exp, and a tile of 128 queries leaves too few registers.
constexpr bool SEEDED = !SOFTCAP && TILE_Q == 64;

struct Storage : Tiles {
  Panels<TILE_K, 2 * TILE_Q> ds[2];
  Panels<64, 4 * 64> dq[2];  // one for each consumer
  Stream stream;
  Barrier pooled[2];
  Ring<2> dq_ring;
};

// The corner of a consumer's piece of dQ, in units of 64.
DEVICE int piece_row(int consumer) { return D <= 64 ? consumer : 0; }
DEVICE int piece_column(int consumer) { return D <= 64 ? 0 : consumer; }

// Starts a piece of iteration `item`'s dQ. It is computed as dQ^T = K^T dS^T,
// which can be written back without bank conflicts.
template <class Keys>
DEVICE void start_piece(Fragment<64>& piece, Storage& shared, const Keys& k, u32 item,
                        int consumer) {
  start_gemm<TILE_K / 16>(piece, mn_major_desc(k, piece_column(consumer)),
                          mn_major_desc(shared.ds[item % 2], piece_row(consumer)));
}

DEVICE void hand_over(Storage& shared, const Fragment<64>& piece, u32 item, int consumer) {
  Barrier& full = shared.dq_ring.claim(2 * item + consumer);
  const bool is_padding = D % 64 && 64 * piece_column(consumer) + 16 * warp_in_group() >= D;
  UNROLL for (int e = 0; e < 4 && !is_padding; e++) {
    const int column = 16 * warp_in_group() + quad() + e / 2 * 8;
    const u32 first = shared.dq[consumer].at(2 * lane_in_quad() + e % 2, 4 * column);
    UNROLL for (int j = 0; j < 8; j++)  // eight queries further each time
      store_shared(first + j * 8 * 128, __float_as_uint(piece.x[j][e]));
  }
  publish_shared();
  full.arrive_as_warp();
}

DEVICE void add_pieces(Storage& shared, const Shape& shape, const MappedTensor<4>& dq_sum) {
  u32 piece = 0;
  shared.stream.queue.follow([&](const WorkTile& work, u32) {
    if (!elected()) return;
    dq_sum.acquire(work);
    NO_UNROLL for (int index = 0; index < 2 * work.iters; index++, piece++) {
      const Iteration iter = find_iter(shape, work, index / 2);
      const int consumer = index % 2, query = iter.tile * TILE_Q + 64 * piece_row(consumer);
      shared.dq_ring.wait(piece);
      dq_sum.queries(work, iter.head).add(shared.dq[consumer], query, 64 * piece_column(consumer));
      wait_for_stores();
      shared.dq_ring.empty[consumer].arrive();
    }
  });
}

DEVICE void consume(Storage& shared, const Shape& shape, const KeyGradient& dk,
                    const KeyGradient& dv, int consumer) {
  Stream& stream = shared.stream;
  const int own_row = 64 * consumer + 16 * warp_in_group();
  const float scale = shape.scale_log2, unscale = __fdividef(-1.f, scale);
  u32 item = 0;
  auto wait_for_last_ds = [&] { shared.pooled[(item - 1) % 2].wait((item - 1) / 2); };

  stream.queue.follow([&](const WorkTile& work, u32 round) {
    const auto &k = shared.k[round % KEY_STAGES], &v = shared.v[round % KEY_STAGES];
    Fragment<D> key_gradient, value_gradient;
    key_gradient.clear(), value_gradient.clear();
    stream.key_ring.wait(round);
    Operand<HELD> held;
    load_operand(held, v, own_row);

    const u32 first = item, end = item + work.iters;
    for (; item != end; item++) {
      const auto &q = shared.q[item % STAGES], &d_out = shared.d_out[item % STAGES];
      stream.ring.wait(item);
      const auto &log_sums = stream.log_sums[item % STAGES], &deltas = stream.deltas[item % STAGES];

      Fragment<TILE_Q> p, ds;
      if (SEEDED) log_sums.spread(p, unscale), deltas.spread(ds, -1.f), pin(ds);
      start_gemm<D / 16>(p, k_major_desc(k, 64 * consumer), k_major_desc(q), SEEDED);
      start_gemm<D / 16>(ds, held, k_major_desc(v, 64 * consumer), k_major_desc(d_out), SEEDED);
      const Iteration iter = stream.iter[item % STAGES];
      wait_for_gemm<1>(p);
      if (SOFTCAP) wait_for_gemm<0>(ds), deltas.subtract_from(ds, 1.f), cap_scores(p, ds, shape);
      if (!SEEDED) log_sums.subtract_from(p, scale);
      p.each([&](float& x, int, int) { x = exp2_fast(SEEDED ? x * scale : x); });
      hide_probabilities(p, shape, work, iter, work.tile * TILE_K + own_row);
      wait_for_gemm<0>(ds);
      if (!SEEDED && !SOFTCAP) deltas.subtract_from(ds, 1.f);
      ds.each_with(p, [](float& x, float probability) { x *= probability; });
      Operand<TILE_Q> p_rounded, ds_rounded;
      round_to_operand(p_rounded, p), round_to_operand(ds_rounded, ds);
      pin(p_rounded), pin(ds_rounded);

      // dQ goes first, so that it is handed over while dV and dK are multiplied.
      wait_for_last_ds();  // which also says that the dS before it is no longer read
      Fragment<64> piece;
      start_piece(piece, shared, k, item - 1, consumer);  // the first one is thrown away
      store_operand(shared.ds[item % 2], own_row, ds_rounded);
      start_adding_gemm(value_gradient, p_rounded, mn_major_desc(d_out));
      start_adding_gemm(key_gradient, ds_rounded, mn_major_desc(q));
      wait_for_gemm<2>(piece);
      if (item != first) hand_over(shared, piece, item - 1, consumer);
      else publish_shared();
      shared.pooled[item % 2].arrive_as_warp();
      wait_for_gemm<0>(key_gradient);
      pin(value_gradient), pin(p_rounded), pin(ds_rounded);
      stream.ring.release(item);
    }
    if (item != first) {
      Fragment<64> piece;
      wait_for_last_ds();
      start_piece(piece, shared, k, item - 1, consumer);
      wait_for_gemm<0>(piece);
      hand_over(shared, piece, item - 1, consumer);
    }
    stream.key_ring.release(round);
    key_gradient.scale(shape.scale, shape.scale);
    store(dk.keys(work, work.split), work.tile * TILE_K + own_row, 0, key_gradient);
    store(dv.keys(work, work.split), work.tile * TILE_K + own_row, 0, value_gradient);
  });
}

KERNEL backward_hopper(const __grid_constant__ Shape shape, const __grid_constant__ Input k,
                       const __grid_constant__ Input v, const __grid_constant__ Input q,
                       const __grid_constant__ Input d_out, const Tensor<4> lse,
                       const Tensor<4> delta, const __grid_constant__ MappedTensor<4> dq_sum,
                       const KeyGradient dk, const KeyGradient dv) {
  Storage& shared = shared_as<Storage>();
  shared.stream.init(shape, 1);
  if (sets_up(1)) {
    for (Barrier& pooled : shared.pooled) pooled.init(CONSUMER_WARPS);
    shared.dq_ring.init(4, 1);
  }
  shared.clear_padding();
  take_roles<24>(
      [&](int job) {
        if (job == 0 && elected()) load_queries(shared, shared.stream, shape, q, d_out);
        if (job == 1) load_keys(shared, shared.stream, k, v);
        if (job == 2) load_statistics(shared.stream, shape, lse, delta);
        if (job == 3) add_pieces(shared, shape, dq_sum);
      },
      [&](int consumer) { consume(shared, shape, dk, dv, consumer); });
}
