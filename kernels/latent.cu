// Multi-head latent attention: flash3.cu where V is the first columns of K.
//
//  * One tile serves both GEMMs. It is so wide that only two fit, so P V follows its scores at
//    once, and frees the slot for the next load.
//  * O is too wide for one consumer's registers, so two hold half of its columns each. The first
//    computes the weights, and each of its threads hands its own to its twin in the second.
#include "flash3_consumer.cuh"

// Both consumers must reach it at the same instruction, and so outside their branches.
DEVICE void meet() { wait_at(3, 2 * WARPGROUP); }

DEVICE void hand_over(Storage& shared, const Operand<TILE_K>& p, const OnlineSoftmax& softmax) {
  const int own = threadIdx.x % WARPGROUP;
  UNROLL for (int k = 0; k < TILE_K / 16; k++)
    shared.handover[k][own] = {p.x[k][0], p.x[k][1], p.x[k][2], p.x[k][3]};
  reinterpret_cast<float4&>(shared.handover[TILE_K / 16][own]) = {
      softmax.shrink[0], softmax.shrink[1], softmax.sum[0], softmax.sum[1]};
}

DEVICE void take_over(Storage& shared, Operand<TILE_K>& p, OnlineSoftmax& softmax) {
  const int own = threadIdx.x % WARPGROUP;
  UNROLL for (int k = 0; k < TILE_K / 16; k++) {
    const uint4 x = shared.handover[k][own];
    p.x[k][0] = x.x, p.x[k][1] = x.y, p.x[k][2] = x.z, p.x[k][3] = x.w;
  }
  const float4 x = reinterpret_cast<float4&>(shared.handover[TILE_K / 16][own]);
  softmax.shrink[0] = x.x, softmax.shrink[1] = x.y, softmax.sum[0] = x.z, softmax.sum[1] = x.w;
}

DEVICE void attend(Consumer& me, Fragment<OWN_COLUMNS>& o, OnlineSoftmax& softmax) {
  Storage& shared = me.shared;
  const float scale = me.shape.scale_log2;
  for (; me.remaining > 0; me.item++) {
    Operand<TILE_K> p;
    shared.k_ring.wait(me.item);
    if (me.first_column() == 0) {
      Fragment<TILE_K> s;
      const auto here = me.start_scores(s);
      wait_for_gemm<0>(s);
      me.accept_scores(s, here);
      softmax.shrink[0] = softmax.shrink[1] = 1.f;
      if (!softmax.try_absorb(p, s, scale)) softmax.absorb(s, scale), round_to_operand(p, s);
    } else {
      if (PAGED) publish_shared();
      if (--me.remaining == 0) shared.q_ring.release(me.round);
    }
    if (COLUMN_GROUPS > 1) {
      meet();  // the second has read the last handover
      if (me.first_column() == 0) hand_over(shared, p, softmax);
      meet();
      if (me.first_column() != 0) take_over(shared, p, softmax);
    }
    if (softmax.raised_any()) softmax.rescale(o);
    start_adding_gemm(o, p, mn_major_desc(shared.k[me.item % STAGES], me.first_column() / 64));
    wait_for_gemm<0>(o);
    shared.k_ring.release(me.item);
  }
}

KERNEL latent(const __grid_constant__ Shape shape, const __grid_constant__ Input q,
              const __grid_constant__ KeyInput k, const __grid_constant__ ValueInput v,
              const __grid_constant__ Result out, const LogSums lse) {
  run_block(shape, q, k, v, out, lse);
}
