// dQ on Hopper, for d above 128 or where it must be deterministic. It has the forward pass's order:
// a block keeps a tile of Q and dO with its gradient, and streams K and V past them. So it needs no
// atomics.
#include "persistent.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

using Input = MappedTensor<2>;
using Keys = Panels<TILE_K, 2 * D>;
constexpr int V_STAGES = D > 192 ? 1 : STAGES;  // V is done with early, so one nearly serves

struct Storage {
  Panels<TILE_Q, 2 * D> q, d_out;
  Keys k[STAGES], v[V_STAGES];
  Ring<1> q_ring;
  Ring<STAGES> k_ring;
  Ring<V_STAGES> v_ring;
  WorkQueue queue;
};

template <int SLOTS>
DEVICE void load_all(Keys (&to)[SLOTS], Ring<SLOTS>& ring, u32& item, const Input& from,
                     const Shape& shape, const WorkTile& work) {
  from.acquire(work);
  NO_UNROLL for (int iter = 0; iter < work.iters; iter++, item++) {
    const int first_key = find_iter(shape, work, iter).tile * TILE_K;
    from.keys(work).load(to[item % SLOTS], ring.claim(item), first_key);
  }
}

DEVICE void produce(Storage& shared, const Shape& shape, const Input& q, const Input& d_out,
                    const Input& k, const Input& v, int job) {
  u32 item = 0;
  if (job == 0 && elected())
    shared.queue.lead(shape, [&](const WorkTile& work, u32) {
      load_all(shared.k, shared.k_ring, item, k, shape, work);
    });
  if (job == 1)
    shared.queue.follow([&](const WorkTile& work, u32) {
      if (elected()) load_all(shared.v, shared.v_ring, item, v, shape, work);
    });
  if (job == 2)
    shared.queue.follow([&](const WorkTile& work, u32 round) {
      if (!elected()) return;
      q.acquire(work), d_out.acquire(work);
      Barrier& full = shared.q_ring.claim(round);
      q.queries(work).load(shared.q, full, work.tile * TILE_Q);
      d_out.queries(work).load(shared.d_out, full, work.tile * TILE_Q);
    });
}

DEVICE void consume(Storage& shared, const Shape& shape, const Tensor<4>& lse,
                    const Tensor<4>& delta, const Tensor<>& dq, int consumer) {
  u32 item = 0;
  shared.queue.follow([&](const WorkTile& work, u32 round) {
    const int first_query = work.tile * TILE_Q + 64 * consumer + 16 * warp_in_group();
    float log_sums[2], deltas[2];
    UNROLL for (int half = 0; half < 2; half++) {
      const int query = first_query + quad() + 8 * half;
      log_sums[half] = or_zero(lse.statistics(work).broadcast(query, lane_in_quad() == 0, 0.f));
      deltas[half] = delta.statistics(work).broadcast(query, lane_in_quad() == 0, 0.f);
    }
    Fragment<D> gradient;
    gradient.clear();
    shared.q_ring.wait(round);

    const int iters = work.iters;
    if (iters == 0) shared.q_ring.release(round);
    for (int iter = 0; iter < iters; iter++, item++) {
      const Keys &k = shared.k[item % STAGES], &v = shared.v[item % V_STAGES];
      Fragment<TILE_K> p, ds;
      shared.k_ring.wait(item);
      start_gemm<D / 16>(p, k_major_desc(shared.q, 64 * consumer), k_major_desc(k));
      shared.v_ring.wait(item);
      start_gemm<D / 16>(ds, k_major_desc(shared.d_out, 64 * consumer), k_major_desc(v));
      const Iteration here = find_iter(shape, work, iter);
      wait_for_gemm<1>(p);
#if SOFTCAP
      wait_for_gemm<0>(ds);
      ds.each([&](float& dp, int half, int) { dp -= deltas[half]; });
      cap_scores(p, ds, shape);
#endif
      if (uniform(here.masked))
        hide_scores(p, shape, work, rows_from(first_query), here.tile * TILE_K);
      p.each([&](float& s, int half, int) {
        s = exp2_fast(fmaf(s, shape.scale_log2, -log_sums[half]));
      });
      wait_for_gemm<0>(ds);
      shared.v_ring.release(item);
      if (iter == iters - 1) shared.q_ring.release(round);

#if !SOFTCAP
      ds.each([&](float& dp, int half, int) { dp -= deltas[half]; });
#endif
      ds.each_with(p, [](float& x, float probability) { x *= probability; });
      Operand<TILE_K> rounded;
      round_to_operand(rounded, ds);
      start_adding_gemm(gradient, rounded, mn_major_desc(k));
      wait_for_gemm<0>(gradient);
      shared.k_ring.release(item);
    }
    gradient.scale(shape.scale, shape.scale);
    store(dq.queries(work), first_query, 0, gradient);
  });
}

KERNEL backward_queries(const __grid_constant__ Shape shape, const __grid_constant__ Input q,
                        const __grid_constant__ Input d_out, const Tensor<4> lse,
                        const Tensor<4> delta, const __grid_constant__ Input k,
                        const __grid_constant__ Input v, const Tensor<> dq) {
  Storage& shared = shared_as<Storage>();
  shared.queue.init(shape, CONSUMER_WARPS + 2);
  if (sets_up(0)) {
    shared.q_ring.init(2, CONSUMER_WARPS);
    shared.k_ring.init(1, CONSUMER_WARPS), shared.v_ring.init(1, CONSUMER_WARPS);
  }
  shared.q.clear_padding(), shared.d_out.clear_padding();
  UNROLL for (Keys& tile : shared.k) tile.clear_padding();
  UNROLL for (Keys& tile : shared.v) tile.clear_padding();
  take_roles<40>([&](int job) { produce(shared, shape, q, d_out, k, v, job); },
                 [&](int consumer) { consume(shared, shape, lse, delta, dq, consumer); });
}
