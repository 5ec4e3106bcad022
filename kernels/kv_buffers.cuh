// The STAGES buffers in shared memory through which flash2.cu and decode.cu stream K and V.
#pragma once
#include "pages.cuh"
#include "tile.cuh"

using KeyInput = Tensor<KV_BYTES>;
using ValueInput = Tensor<KV_BYTES, VALUE_DIM>;

struct KvBuffers {
  using Keys = Tile<TILE_K, D, KV_BYTES>;
  using Values = Tile<TILE_K, LATENT ? D : D_V, KV_BYTES>;
  const Shape& shape;
  const WorkTile& work;
  u32 base;
  Pages pages;  // of the next tile to load: asked for early, since its copies must wait for them

  DEVICE KvBuffers(const Shape& shape, const WorkTile& work, u32 base)
      : shape(shape), work(work), base(base) {
    pages.load(shape, work, 0, warp() == 0);
  }

  DEVICE Keys keys(int iter) const { return Keys{base}.buffer(iter % STAGES); }
  DEVICE Values values(int iter) const {
    return Values{LATENT ? base : Keys{base}.end(STAGES)}.buffer(iter % STAGES);
  }

  // The whole block calls this for each iteration in turn. Each call is one group of copies.
  DEVICE void start_loading(const KeyInput& k, const ValueInput& v, int iter) {
    if (PAGED && iter < work.iters) {
      pages.gather<THREADS / 32>(keys(iter), k, work);
      if (!LATENT) pages.gather<THREADS / 32>(values(iter), v, work);
      pages.load(shape, work, iter + 1, warp() == 0);
    } else if (iter < work.iters) {
      const int first_key = find_iter(shape, work, iter).tile * TILE_K;
      const auto key_rows = k.keys(work), value_rows = v.keys(work);
      keys(iter).load_async(key_rows, first_key);
      if (!LATENT) values(iter).load_async(value_rows, first_key);
    }
    commit_copies();
  }
};
