// FlashAttention-3: the work of flash2.cu, arranged so that Hopper's tensor cores rarely wait.
//
//  * A producer has TMA fetch every tile, and blocks are persistent: see persistent.cuh.
//  * A consumer warpgroup has 64 rows. It starts the next tile's scores and the last tile's P V
//    together. While it then takes its exponentials, another consumer's GEMMs run.
//  * The query heads that share a KV head are packed into one tile, so that few queries fill it.
//  * Nearly every tile is weighed against an old maximum, and then O needs no rescaling.
//  * If there is room, O leaves by TMA too. A tile's splits may join in a cluster: see cluster.cuh.
#include "flash3_consumer.cuh"

#if FP8
#include "flash3_fp8.cuh"
#else
// P V runs one iteration behind Q K^T.
DEVICE void attend(Consumer& me, Fragment<D_V>& o, OnlineSoftmax& softmax) {
  Storage& shared = me.shared;
  const float scale = me.shape.scale_log2;
  Fragment<TILE_K> s;
  Operand<TILE_K> p;
  auto start_output = [&] {
    shared.v_ring.wait(me.item - 1);
    if (PAGED) publish_shared();
    start_adding_gemm(o, p, mn_major_desc(shared.v[(me.item - 1) % STAGES]));
  };
  auto wait_for_output = [&] {
    wait_for_gemm<0>(o);
    shared.v_ring.release(me.item - 1);
  };
  auto wait_for_next_keys = [&] { if (me.remaining > 0) shared.k_ring.wait(me.item + 1); };

  shared.k_ring.wait(me.item);
  const auto first = me.start_scores(s);
  wait_for_gemm<0>(s);
  me.accept_scores(s, first);
  softmax.absorb(s, scale);
  round_to_operand(p, s);
  wait_for_next_keys();

  for (me.item++; me.remaining > 0; me.item++) {
    wait_for_turn(me.index);
    const auto here = me.start_scores(s);
    start_output();
    pass_turn(me.index);
    wait_for_gemm<1>(s);
    me.accept_scores(s, here);
    wait_for_next_keys();  // asking takes time, even if they are there
    wait_for_output();
    if (!softmax.try_absorb(p, s, scale)) {
      softmax.absorb(s, scale);
      softmax.rescale(o);
      round_to_operand(p, s);
    }
  }
  start_output();
  wait_for_output();
}
#endif

KERNEL flash3(const __grid_constant__ Shape shape, const __grid_constant__ Input q,
              const __grid_constant__ KeyInput k, const __grid_constant__ ValueInput v,
              const __grid_constant__ Result out, const LogSums lse) {
  run_block(shape, q, k, v, out, lse);
}
