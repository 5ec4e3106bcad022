// For the naive kernels that run along rows of the score matrix. ROW_THREADS threads share a row,
// and hold TILE_K of its scores between them.
#pragma once
#include "fragment.cuh"

constexpr int ROW_THREADS = THREADS / TILE_Q;
constexpr int CHUNKS = TILE_K / ROW_THREADS / 8;  // of 8 scores, for each thread
constexpr float LOG2_E = 1.44269504f;

DEVICE int own_query(const WorkTile& work) {
  return work.tile * TILE_Q + threadIdx.x / ROW_THREADS;
}
DEVICE bool first_in_row() { return threadIdx.x % ROW_THREADS == 0; }

// One thread's share of an iteration. The values stay packed in 16 bits, to save registers.
struct RowPiece {
  u32 pairs[CHUNKS][4];

  DEVICE static int key(int iter, int chunk) {
    return iter * TILE_K + (chunk * ROW_THREADS + threadIdx.x % ROW_THREADS) * 8;
  }

  DEVICE void load(const Matrix<2>& from, int query, int iter) {
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      const uint4 x = from.load<uint4>(query, key(iter, c));
      pairs[c][0] = x.x, pairs[c][1] = x.y, pairs[c][2] = x.z, pairs[c][3] = x.w;
    }
  }

  DEVICE void store(const Matrix<2>& to, int query, int iter) const {
    UNROLL for (int c = 0; c < CHUNKS; c++)
      to.store(query, key(iter, c), uint4{pairs[c][0], pairs[c][1], pairs[c][2], pairs[c][3]});
  }

  // Sets to -inf the scores that the mask hides, and those past the end of the row.
  DEVICE void hide(const Shape& shape, const WorkTile& work, int query, int iter) {
    const Range<false> seen(shape, work, query);
    const u32 hidden = pack(MINUS_INFINITY, MINUS_INFINITY);
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      const int first = key(iter, c);
      if (!MASK_BLOCK && seen.contains(first) && seen.contains(first + 7)) continue;
      UNROLL for (int e = 0; e < 8; e++) {
        const u32 half = e % 2 ? 0xffff0000 : 0x0000ffff;
        if (!seen.contains(first + e) || !block_is_kept(shape, query, first + e))
          pairs[c][e / 2] = pairs[c][e / 2] & ~half | hidden & half;
      }
    }
  }

  // The largest score, times log2(e).
  DEVICE float largest() const {
    u32 top = pairs[0][0];
    UNROLL for (int i = 1; i < 4 * CHUNKS; i++)
      asm("max." ELEMENT "x2 %0, %0, %1;" : "+r"(top) : "r"(pairs[i / 4][i % 4]));
    return __fmul_rn(fmaxf(unpack(top).x, unpack(top).y), LOG2_E);
  }

  template <class F>
  DEVICE void apply(F f) {
    UNROLL for (int i = 0; i < 4 * CHUNKS; i++) {
      const float2 x = unpack(pairs[i / 4][i % 4]);
      pairs[i / 4][i % 4] = pack(f(x.x), f(x.y));
    }
  }

  // Replaces each score by exp(score) / 2^offset, and returns their sum.
  DEVICE float exponentiate(float offset) {
    float sum = 0.f;
    apply([&](float score) {
      const float weight = exp2_fast(fmaf(score, LOG2_E, -or_zero(offset)));
      sum += weight;
      return weight;
    });
    return sum;
  }
};

// A sum of exponentials, held as sum * 2^largest so that it cannot overflow.
struct ExponentialSum {
  float largest = MINUS_INFINITY, sum = 0.f;

  DEVICE void raise_to(float value) {
    sum *= exp2_fast(largest - or_zero(value));
    largest = value;
  }

  // Leaves the terms that it adds in `scores`.
  DEVICE void add(RowPiece& scores) {
    raise_to(fmaxf(largest, scores.largest()));
    sum += scores.exponentiate(largest);
  }

  template <int LANES>
  DEVICE void merge_lanes() {
    raise_to(max_over<LANES>(largest));
    sum = sum_over<LANES>(sum);
  }

  // The log-sum-exp of the whole row: by shuffles within a warp, and through shared memory
  // between warps. Every thread of the block must call this.
  DEVICE float log_over_row() {
    constexpr int WARPS = ROW_THREADS / 32;
    merge_lanes<32>();
    if constexpr (WARPS > 1) {
      __shared__ float2 of_warp[THREADS / 32];
      if (lane() == 0) of_warp[warp()] = {largest, sum};
      __syncthreads();
      const float2 other = of_warp[warp() / WARPS * WARPS + lane() % WARPS];
      largest = other.x, sum = other.y;
      merge_lanes<WARPS>();
    }
    return or_zero(largest) + __log2f(sum);
  }
};
