// Linear attention: a block takes 64 columns of one state through a run of chunks.
//
//   OUTPUTS     it writes O as it goes, so no state reaches memory: linear_fused.cu
//   SNAPSHOTS   it writes the state before each chunk, for linear_outputs.cu: linear_states.cu
//   neither     it writes only what its segment of the sequence adds to a state of zero,
//   TRANSITION  or what that segment makes of the identity, with V at zero: linear_segments.cu
//
// With the last two, linear_carry.cu finds the state at each segment's start. All the segments can
// then run at once, which is how a few heads fill the card.
#pragma once
#include "linear_chunk.cuh"

struct Storage {
  ChunkTiles stages[2];
  Gates gates[2];
  Decays decays[THREADS / 32];
};

DEVICE void scan(const Recurrence& shape, const Arrays& arrays) {
  Storage& shared = shared_as<Storage>();
  const Place at = begin_work(shape);
  auto start_of = [&](u32 segment) {  // chunks * segment / all, in a form that cannot overflow
    const u32 chunks = ceil_div(at.n, CHUNK), all = shape.segments;
    return min(at.n, int(chunks / all * segment + chunks % all * segment / all) * CHUNK);
  };
  const int start = SPLIT ? start_of(at.split) : 0, stop = SPLIT ? start_of(at.split + 1) : at.n;
  const int column = at.tile * TILE_Q, own_column = column + 16 * warp();
  Decays& decays = shared.decays[warp()];

  auto fetch = [&](int stage, int token) {  // past the segment's end it moves nothing
    ChunkTiles& tiles = shared.stages[stage];
    load_async(tiles.k, arrays.k.tokens(at, at.kv_head, stop), token);
    if (OUTPUTS) load_async(tiles.q, arrays.q.tokens(at, at.kv_head, stop), token);
    if (!TRANSITION) load_async(tiles.values, arrays.v.tokens(at, at.head, stop), token, column);
    if (DELTA) load_async(tiles.weights, arrays.t.tokens(at, at.head, stop), token);
    shared.gates[stage].load_async(arrays.g.tokens(at, at.head, stop), token);
    commit_copies();
  };
  fetch(0, start);

  State state;
  auto is_diagonal = [&](int half, int row) { return row == own_column + quad() + 8 * half; };
  if (OUTPUTS && SPLIT) load(state, arrays.starts.part(at, at.split, VALUE_DIM), own_column);
  else if (READS_STATE) load_state(state, arrays.first_state.part(at, 0, HEAD_DIM), own_column);
  else state.each([&](float& x, int half, int row) { x = TRANSITION && is_diagonal(half, row); });
  float all_decays = 1.f;

  NO_UNROLL for (int token = start, stage = 0; token < stop; token += CHUNK, stage ^= 1) {
    ChunkTiles& tiles = shared.stages[stage];
    Operand<D> before = rounded(state);
    wait_for_copies<0>();
    share_tiles();

    Fragment<CHUNK> recalled, scores, output;
    if (DELTA) start_product(recalled, before, k_major_desc(tiles.k));
    if (OUTPUTS) start_product(output, before, k_major_desc(tiles.q));
    fetch(stage ^ 1, token + CHUNK);
    decays.set(shared.gates[stage]);

    // What the chunk writes to the state: V, or by the delta rule T (V - K S).
    Operand<CHUNK> values = {};
    if (!TRANSITION) values = read_transposed(tiles.values);
    Fragment<CHUNK> written;
    widen(written, values);
    if (DELTA) {
      wait_for_product<OUTPUTS>(recalled);
      UNROLL for (int j = 0; j < CHUNK / 8; j++)
        UNROLL for (int e = 0; e < 4; e++)
          written.x[j][e] -= recalled.x[j][e] * decays.before(8 * j + 2 * lane_in_quad() + e % 2);
      values = rounded(written);
      start_product(recalled, values, k_major_desc(tiles.weights));
    }
    if (OUTPUTS) start_scores(scores, tiles), wait_for_product<1 + DELTA>(output);
    if (SNAPSHOTS)
      store(arrays.snapshots.part(at, at.first_chunk + token / CHUNK, VALUE_DIM), own_column, 0,
            state);
    const float decay = decays.before(CHUNK - 1);
    if (DECAYS) state.scale(decay, decay), all_decays *= decay;
    if (DELTA) {
      wait_for_product<OUTPUTS>(recalled);
      written = recalled, values = rounded(written);
    }

    written.each([&](float& x, int, int own) { x *= decays.after(own); });
    Operand<CHUNK> lasting = rounded(written);
    start_product(state, lasting, mn_major_desc(tiles.k), true);
    if (OUTPUTS) {
      wait_for_product<1>(scores);
      const Operand<CHUNK> weights = causal_weights(scores, decays, shape.scale);
      if (DELTA) __syncthreads();  // they take T's place
      start_own_tokens(output, values, weights, tiles.weights, decays, shape.scale);
      wait_for_product<0>(output);
    }
    wait_for_product<0>(state);
    if (OUTPUTS)
      store_transposed(arrays.o.tokens(at, at.head, stop), token, column, tiles.values,
                       rounded(output));
    if (SNAPSHOTS && DELTA)
      store_transposed(arrays.u.tokens(at, at.head, stop), token, column, tiles.values, values);
  }
  wait_for_copies<0>();

  if (TRANSITION) {  // less the plain decay, so that 16 bits do not round away a state that lasts
    state.each([&](float& x, int half, int row) {
      x -= is_diagonal(half, row) ? all_decays : 0.f;
    });
    store(arrays.transitions.part(at, at.split, HEAD_DIM), own_column, 0, state);
  } else if (SPLIT && !OUTPUTS) {
    store(arrays.sums.part(at, at.split, VALUE_DIM), own_column, 0, state);
    if (DECAYS && threadIdx.x < TILE_Q)
      arrays.decays.part(at, at.split, VALUE_DIM).store(column + threadIdx.x, 0, all_decays);
  } else if (!SPLIT) {
    store_state(arrays.last_state.part(at, 0, HEAD_DIM), own_column, state);
  }
}
