// dK and dV on Hopper, for d above 128, where a warpgroup has registers for only one of them.
//
// So two consumers work on the same 64 keys. The first computes P and gathers dV. The second takes
// P from it, computes dS and gathers dK. Under so few keys, adding dQ up in L2 would take longer
// than computing S and dP again, which backward_queries.cu does.
#include "backward_producer.cuh"
#include "wgmma.cuh"

static_assert(TILE_K == 64 && D > 128, "both consumers work on the same keys");
constexpr int HELD = 128;  // columns of K or V in registers, which spares shared memory's bandwidth

struct Storage : Tiles {
  uint4 p[2][TILE_Q / 16][WARPGROUP];  // each thread's share, for its twin in the other consumer
  Stream stream;
  Ring<2, EVERY_LANE> p_ring;

  DEVICE void send(u32 item, const Operand<TILE_Q>& from) {
    Barrier& full = p_ring.claim(item);
    UNROLL for (int k = 0; k < TILE_Q / 16; k++)
      p[item % 2][k][threadIdx.x % WARPGROUP] = reinterpret_cast<const uint4&>(from.x[k]);
    full.arrive();
  }
  DEVICE void receive(u32 item, Operand<TILE_Q>& to) {
    p_ring.wait(item);
    UNROLL for (int k = 0; k < TILE_Q / 16; k++)
      reinterpret_cast<uint4&>(to.x[k]) = p[item % 2][k][threadIdx.x % WARPGROUP];
    p_ring.release(item);
  }
};

template <bool FIRST>
DEVICE void consume(Storage& shared, const Shape& shape, const KeyGradient& out) {
  Stream& stream = shared.stream;
  const auto& own = FIRST ? shared.k[0] : shared.v[0];
  u32 item = 0;
  stream.queue.follow([&](const WorkTile& work, u32 round) {
    const int first_key = work.tile * TILE_K + 16 * warp_in_group();
    Fragment<D> gradient;
    Operand<HELD> held;
    gradient.clear();
    stream.key_ring.wait(round);
    load_operand(held, own, 16 * warp_in_group());

    for (const u32 end = item + work.iters; item != end; item++) {
      const auto &q = shared.q[item % STAGES], &d_out = shared.d_out[item % STAGES];
      stream.ring.wait(item);
      const Iteration iter = stream.iter[item % STAGES];
      Fragment<TILE_Q> x, subtracted;  // S and the log-sum-exp, or dP and delta
#if SOFTCAP
      if (!FIRST) stream.deltas[item % STAGES].spread(subtracted, 1.f);
#else
      (FIRST ? stream.log_sums : stream.deltas)[item % STAGES].spread(subtracted, 1.f);
#endif
      start_gemm<D / 16>(x, held, k_major_desc(own), k_major_desc(FIRST ? q : d_out), false);
      wait_for_gemm<0>(x);

      Operand<TILE_Q> rounded;
      if constexpr (FIRST) {
#if SOFTCAP  // the other consumer gets P times the cap's slope
        Fragment<TILE_Q> slopes;
        slopes.each([](float& slope, int, int) { slope = 1.f; });
        cap_scores(x, slopes, shape);
        stream.log_sums[item % STAGES].subtract_from(x, shape.scale_log2);
        x.each([](float& s, int, int) { s = exp2_fast(s); });
        hide_probabilities(x, shape, work, iter, first_key);
        slopes.each_with(x, [](float& slope, float probability) { slope *= probability; });
        round_to_operand(rounded, slopes);
        shared.send(item, rounded);
        round_to_operand(rounded, x);
#else
        x.each_with(subtracted, [&](float& s, float log_sum) {
          s = exp2_fast(fmaf(s, shape.scale_log2, -log_sum));
        });
        hide_probabilities(x, shape, work, iter, first_key);
        round_to_operand(rounded, x);
        shared.send(item, rounded);
#endif
      } else {
        Fragment<TILE_Q> p;
        x.each_with(subtracted, [](float& dp, float delta) { dp -= delta; });
        shared.receive(item, rounded);
        widen(p, rounded);
        x.each_with(p, [](float& ds, float probability) { ds *= probability; });
        round_to_operand(rounded, x);
      }
      start_adding_gemm(gradient, rounded, mn_major_desc(FIRST ? d_out : q));
      wait_for_gemm<0>(gradient);
      stream.ring.release(item);
    }
    stream.key_ring.release(round);
    if (!FIRST) gradient.scale(shape.scale, shape.scale);
    store(out.keys(work, work.split), first_key, 0, gradient);
  });
}

KERNEL backward_keys(const __grid_constant__ Shape shape, const __grid_constant__ Input k,
                     const __grid_constant__ Input v, const __grid_constant__ Input q,
                     const __grid_constant__ Input d_out, const Tensor<4> lse,
                     const Tensor<4> delta, const KeyGradient dk, const KeyGradient dv) {
  Storage& shared = shared_as<Storage>();
  shared.stream.init(shape, 0);
  if (sets_up(1)) shared.p_ring.init(WARPGROUP, 4);
  shared.clear_padding();
  take_roles<40>(
      [&](int job) {
        if (job == 0 && elected()) load_queries(shared, shared.stream, shape, q, d_out);
        if (job == 1) load_keys(shared, shared.stream, k, v);
        if (job == 2) load_statistics(shared.stream, shape, lse, delta);
      },
      [&](int consumer) {
        if (consumer == 0) consume<true>(shared, shape, dv);
        else consume<false>(shared, shape, dk);
      });
}
