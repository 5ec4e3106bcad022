// Persistent blocks: a block stays on its SM and takes work tile after work tile, so that the next
// one's loads are under way while this one's results are written.
//
// The block's first warpgroup, the producer, moves data, with one job to each of its warps. The
// others, the consumers, do nothing but arithmetic. One thread leads: it draws the work tiles.
#pragma once
#include "hopper.cuh"

constexpr int CONSUMERS = THREADS / WARPGROUP - 1, CONSUMER_WARPS = 4 * CONSUMERS;

// One thread of each of the producer's last two warps.
DEVICE bool sets_up(int which) { return threadIdx.x == 64 + 32 * which; }

// The work tiles that have been drawn. Launches that may run side by side are given different
// counters.
__device__ u32 drawn[COUNTERS];

struct WorkQueue {
  static constexpr int SLOTS = 4;
  WorkTile work_tiles[SLOTS];  // negative iterations mean that there is no more work
  Ring<SLOTS, EVERY_LANE> ring;

  // The whole block calls it. The first work tile is found while other warps set barriers up.
  DEVICE void init(const Shape& shape, int following_warps) {
    if (threadIdx.x == 0) find_work(shape, blockIdx.x, work_tiles[0]);
    if (threadIdx.x == 32) ring.init(1, following_warps);
  }

  // Calls run(work, round) for each work tile that this thread draws. `round` counts them.
  template <bool WAITS = true, class F>
  DEVICE void lead(const Shape& shape, F run) {
    ring.full[0].arrive();
    if (WAITS) follow_previous_launch();
    for (u32 round = 0;;) {
      run(work_tiles[round % SLOTS], round);
      // Every work tile draws one number, so the counter has wrapped to 0 when the launch ends.
      const u32 index = gridDim.x + atomicInc(drawn + shape.counter, shape.work_tiles - 1);
      Barrier& full = ring.claim(++round);
      WorkTile& next = work_tiles[round % SLOTS];
      if (index < shape.work_tiles) find_work(shape, index, next);
      else next.iters = -1;
      full.arrive();
      if (index >= shape.work_tiles) break;
    }
    if (blockIdx.x == gridDim.x - 1) outlast_previous_launch();  // the others free their SMs
  }

  // The same for a whole warp that follows.
  template <bool WAITS = true, class F>
  DEVICE void follow(F run) {
    if (WAITS) follow_previous_launch();
    for (u32 round = 0; ring.wait(round), work_tiles[round % SLOTS].iters >= 0; round++) {
      run(work_tiles[round % SLOTS], round);
      ring.release(round);
    }
  }
};

// Calls produce(warp) or consume(warpgroup), once the barriers are set up. The producer
// keeps REGISTERS for each thread, and hands the rest to the consumers.
template <int REGISTERS, class P, class C>
DEVICE void take_roles(P produce, C consume) {
  publish_shared();
  __syncthreads();
  const int job = uniform(warp()), role = job / 4;
  if (role == 0) {
    if constexpr (CONSUMERS > 1) shrink_registers<REGISTERS>();
    produce(job);
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<(512 - REGISTERS) / CONSUMERS / 8 * 8>();
    consume(role - 1);
  }
}
