// Linear attention in segments: a block takes 64 columns of one state from each segment's start to
// the next one's, with one GEMM for the delta rule and none for the others.
#include "linear_chunk.cuh"

struct Storage { Panels<D, 2 * D> transitions[2]; };

KERNEL linear_carry(const Recurrence shape, const Arrays arrays) {
  Storage& shared = shared_as<Storage>();
  const Place at = begin_work(shape);
  const int column = at.tile * TILE_Q + 16 * warp();

  State state, sum;
  float decays[2] = {1.f, 1.f};
  auto fetch = [&](int segment) {  // past the last one it moves nothing
    const bool exists = segment < shape.segments;
    if (DELTA) {
      const Matrix<2> transition = arrays.transitions.part(at, segment, exists * HEAD_DIM);
      load_async(shared.transitions[segment % 2], transition, 0);
      commit_copies();
    }
    load(sum, arrays.sums.part(at, segment, exists * VALUE_DIM), column);
    const Matrix<4> rows = arrays.decays.part(at, segment, exists * VALUE_DIM);
    UNROLL for (int half = 0; half < 2 * DECAYS; half++)
      decays[half] = load_together<float>(rows, column + quad() + 8 * half, 0, !lane_in_quad());
  };
  fetch(0);
  if (READS_STATE) load_state(state, arrays.first_state.part(at, 0, HEAD_DIM), column);
  else state.clear();

  NO_UNROLL for (int segment = 0; segment < shape.segments; segment++) {
    store(arrays.starts.part(at, segment, VALUE_DIM), column, 0, state);
    Operand<D> before = rounded(state);
    state.scale(decays[0], decays[1]);
    state.each_with(sum, [](float& x, float added) { x += added; });
    if (DELTA) {
      wait_for_copies<0>();
      share_tiles();
      start_product(state, before, mn_major_desc(shared.transitions[segment % 2]), true);
    }
    fetch(segment + 1);
    if (DELTA) wait_for_product<0>(state);
  }
  wait_for_copies<0>();
  store_state(arrays.last_state.part(at, 0, HEAD_DIM), column, state);
}
