// Staged linear attention's last launch: a block makes 64 columns of one chunk's output, from the
// state that linear_states.cu stored for that chunk.
#include "linear_chunk.cuh"

struct Storage {
  ChunkTiles tiles;
  Panels<TILE_Q, 2 * D> state;
  Gates gates;
  Decays decays[THREADS / 32];
};

KERNEL linear_outputs(const Recurrence shape, const Arrays arrays) {
  Storage& shared = shared_as<Storage>();
  ChunkTiles& tiles = shared.tiles;
  Decays& decays = shared.decays[warp()];
  const Place at = begin_work(shape);
  const int token = at.tile * CHUNK, column = at.split * TILE_Q;

  load_async(tiles.q, arrays.q.tokens(at, at.kv_head, at.n), token);
  load_async(tiles.k, arrays.k.tokens(at, at.kv_head, at.n), token);
  load_async(tiles.values, (DELTA ? arrays.u : arrays.v).tokens(at, at.head, at.n), token, column);
  load_async(shared.state, arrays.snapshots.part(at, at.first_chunk + at.tile, VALUE_DIM), column);
  shared.gates.load_async(arrays.g.tokens(at, at.head, at.n), token);
  commit_copies();
  wait_for_copies<0>();
  share_tiles();

  Operand<D> state;
  load_operand(state, shared.state, 16 * warp());
  Operand<CHUNK> values = read_transposed(tiles.values);
  Fragment<CHUNK> scores, output;
  start_scores(scores, tiles);
  start_product(output, state, k_major_desc(tiles.q));
  decays.set(shared.gates);
  wait_for_product<1>(scores);
  const Operand<CHUNK> weights = causal_weights(scores, decays, shape.scale);
  wait_for_product<0>(output);
  start_own_tokens(output, values, weights, tiles.weights, decays, shape.scale);
  wait_for_product<0>(output);
  store_transposed(arrays.o.tokens(at, at.head, at.n), token, column, tiles.values,
                   rounded(output));
}
