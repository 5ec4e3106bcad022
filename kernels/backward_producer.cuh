// What the Hopper backward kernels stream past a tile of keys, and the three warps that fetch it.
#pragma once
#include "gradient.cuh"
#include "persistent.cuh"

using Input = MappedTensor<2>;
constexpr int KEY_STAGES = D <= 64 ? 2 : 1;  // narrow work tiles are short, and leave room

// The launch ahead is delta.cu. It has waited for the call's inputs before it lets this one start.
constexpr bool WAITS_FOR_INPUTS = false;

struct Tiles {
  Panels<TILE_K, 2 * D> k[KEY_STAGES], v[KEY_STAGES];
  Panels<TILE_Q, 2 * D> q[STAGES], d_out[STAGES];

  DEVICE void clear_padding() {
    UNROLL for (int i = 0; i < KEY_STAGES; i++) k[i].clear_padding(), v[i].clear_padding();
    UNROLL for (int i = 0; i < STAGES; i++) q[i].clear_padding(), d_out[i].clear_padding();
  }
};

// One number for each query of a tile, so ordered that a lane reads four of its own at once.
struct alignas(16) Statistics {
  float x[TILE_Q];

  DEVICE u32 at(u32 query) const {
    return shared_address(x + query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2);
  }
  // Calls f(value, its query's number) on each of this lane's values.
  template <class F>
  DEVICE void each(Fragment<TILE_Q>& tile, F f) const {
    UNROLL for (int j = 0; j < TILE_Q / 8; j += 2) {
      float own[4];
      asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(own[0]), "=f"(own[1]), "=f"(own[2]), "=f"(own[3])
                   : "r"(shared_address(x + 8 * j + 4 * lane_in_quad())) : "memory");
      UNROLL for (int e = 0; e < 8; e++) f(tile.x[j + e / 4][e % 4], own[e / 4 * 2 + e % 2]);
    }
  }
  // Sets each column of a fragment to its query's number, times `factor`.
  DEVICE void spread(Fragment<TILE_Q>& to, float factor) const {
    each(to, [&](float& value, float own) { value = own * factor; });
  }
  // Sets each value to itself times `factor`, less its query's number.
  DEVICE void subtract_from(Fragment<TILE_Q>& to, float factor) const {
    each(to, [&](float& value, float own) { value = fmaf(value, factor, -own); });
  }
};

struct Stream {
  Statistics log_sums[STAGES], deltas[STAGES];
  Iteration iter[STAGES];
  Ring<KEY_STAGES, EVERY_LANE> key_ring;
  Ring<STAGES, EVERY_LANE> ring;
  WorkQueue queue;

  DEVICE void init(const Shape& shape, int other_followers) {
    queue.init(shape, CONSUMER_WARPS + 2 + other_followers);
    if (!sets_up(0)) return;
    key_ring.init(2, CONSUMER_WARPS);
    ring.init(2 + 32, CONSUMER_WARPS);  // two tiles, and each lane's statistics
  }
};

DEVICE void load_queries(Tiles& tiles, Stream& stream, const Shape& shape, const Input& q,
                         const Input& d_out) {
  u32 item = 0;
  stream.queue.lead<WAITS_FOR_INPUTS>(shape, [&](const WorkTile& work, u32) {
    q.acquire(work), d_out.acquire(work);
    NO_UNROLL for (int index = 0; index < work.iters; index++, item++) {
      const Iteration iter = find_iter(shape, work, index);
      const u32 slot = item % STAGES;
      Barrier& full = stream.ring.claim(item);
      stream.iter[slot] = iter;
      q.queries(work, iter.head).load(tiles.q[slot], full, iter.tile * TILE_Q);
      d_out.queries(work, iter.head).load(tiles.d_out[slot], full, iter.tile * TILE_Q);
    }
  });
}

DEVICE void load_keys(Tiles& tiles, Stream& stream, const Input& k, const Input& v) {
  stream.queue.follow<WAITS_FOR_INPUTS>([&](const WorkTile& work, u32 round) {
    if (!elected()) return;
    k.acquire(work), v.acquire(work);
    Barrier& full = stream.key_ring.claim(round);
    k.keys(work).load(tiles.k[round % KEY_STAGES], full, work.tile * TILE_K);
    v.keys(work).load(tiles.v[round % KEY_STAGES], full, work.tile * TILE_K);
  });
}

// The statistics are too small and too loosely aligned for TMA, so a whole warp copies them.
DEVICE void load_statistics(Stream& stream, const Shape& shape, const Tensor<4>& lse,
                            const Tensor<4>& delta) {
  u32 item = 0;
  stream.queue.follow([&](const WorkTile& work, u32) {
    NO_UNROLL for (int index = 0; index < work.iters; index++, item++) {
      const Iteration iter = find_iter(shape, work, index);
      Barrier& full = stream.ring.claim(item);
      auto copy = [&](const Statistics& to, const Matrix<4>& from) {
        const u32 row = unhoisted(lane()), address = to.at(row);
        const int query = iter.tile * TILE_Q + row;
        const char* source = from.at(query, 0);
        UNROLL for (int i = 0; i < TILE_Q; i += 32)
          copy_float_async(address + 4 * i, source + 4 * i, from.clip(query + i, 0, 1, LOADED));
      };
      copy(stream.log_sums[item % STAGES], lse.statistics(work, iter.head));
      copy(stream.deltas[item % STAGES], delta.statistics(work, iter.head));
      commit_copies();
      wait_for_copies<0>();
      full.arrive();
    }
  });
}
