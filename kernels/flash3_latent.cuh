// flash3.cu's main loop when V is the first columns of K, as in multi-head latent attention.
//
// One tile serves both GEMMs. It is so wide that only two fit, so P V follows its scores at once,
// and frees the slot for the next load. O is too wide for one consumer's registers, so two hold
// half of its columns each. Both compute the same scores, in time that HBM takes anyway.
#pragma once
#include "flash3_consumer.cuh"

DEVICE void attend(Consumer& me, Fragment<OWN_COLUMNS>& o, OnlineSoftmax& softmax) {
  Storage& shared = me.shared;
  const float scale = me.shape.scale_log2;
  for (; me.remaining > 0; me.item++) {
    Fragment<TILE_K> s;
    Operand<TILE_K> p;
    shared.k_ring.wait(me.item);
    const auto here = me.start_scores(s);
    wait_for_gemm<0>(s);
    me.accept_scores(s, here);
    softmax.absorb_lazily(p, s, o, scale);

    start_adding_gemm(o, p, sum_down(shared.k[me.item % STAGES], me.first_column() / 64));
    wait_for_gemm<0>(o);
    shared.k_ring.release(me.item);
  }
}
