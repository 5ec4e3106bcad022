// Linear attention token by token, in fp32 and without tensor cores: decode. The state's bytes are
// all that matters. A block holds TILE_Q of its columns, and a thread 8 rows of 4.
#include "linear.cuh"

constexpr int ROWS = 8, WARPS = THREADS / 32, LANES = TILE_Q / 4;  // along a row

struct Token { uint4 q, k; uint2 v; float g, beta; };  // a thread's part of it

template <class Vector, int COUNT>
DEVICE void unpack(float (&to)[COUNT], const Vector& bits) {
  UNROLL for (int i = 0; i < COUNT / 2; i++) {
    const float2 pair = unpack(reinterpret_cast<const u32*>(&bits)[i]);
    to[2 * i] = pair.x, to[2 * i + 1] = pair.y;
  }
}

// Sums each number over the threads that have the same columns.
template <int COUNT>
DEVICE void sum_down(float (&x)[COUNT]) {
  __shared__ float partial[WARPS][COUNT][LANES];
  UNROLL for (int i = 0; i < COUNT; i++) {
    UNROLL for (int far = LANES; far < 32; far *= 2)
      x[i] += __shfl_xor_sync(ALL_LANES, x[i], far);
    if (WARPS > 1 && lane() < LANES) partial[warp()][i][lane()] = x[i];
  }
  if (WARPS == 1) return;
  __syncthreads();
  UNROLL for (int i = 0; i < COUNT; i++) {
    x[i] = 0.f;
    UNROLL for (int w = 0; w < WARPS; w++) x[i] += partial[w][i][lane() % LANES];
  }
}

KERNEL linear_step(const Recurrence shape, const Arrays arrays) {
  const Place at = begin_work(shape);
  const int row = threadIdx.x / LANES * ROWS;
  const int column = at.tile * TILE_Q + threadIdx.x % LANES * 4;
  const bool is_left = threadIdx.x % LANES == 0, is_top = row == 0, is_first = threadIdx.x == 0;
  float state[ROWS][4];
  UNROLL for (int r = 0; r < ROWS; r++) {
    float4 x = {};
    if (READS_STATE) x = arrays.first_state.part(at, 0, HEAD_DIM).load<float4>(row + r, column);
    state[r][0] = x.x, state[r][1] = x.y, state[r][2] = x.z, state[r][3] = x.w;
  }

  auto fetch = [&](int token) {
    Token own = {};
    own.q = load_together<uint4>(arrays.q.tokens(at, at.kv_head, at.n), token, row, is_left);
    own.k = load_together<uint4>(arrays.k.tokens(at, at.kv_head, at.n), token, row, is_left);
    own.v = load_together<uint2>(arrays.v.tokens(at, at.head, at.n), token, column, is_top);
    if (DECAYS)
      own.g = load_together<float>(arrays.g.tokens(at, at.head, at.n), token, 0, is_first);
    if (DELTA)
      own.beta = load_together<float>(arrays.beta.tokens(at, at.head, at.n), token, 0, is_first);
    return own;
  };
  Token next = fetch(0);

  NO_UNROLL for (int token = 0; token < at.n; token++) {
    float q[ROWS], k[ROWS], v[4];
    unpack(q, next.q), unpack(k, next.k), unpack(v, next.v);
    const float decay = DECAYS ? expf(next.g) : 1.f, beta = next.beta;
    if (token + 1 < at.n) next = fetch(token + 1);

    // One reduction serves both: q (S + k u) = q S + (q . k) u.
    constexpr int QUERIED = 0, OVERLAP = 4, RECALLED = 5;
    float sums[RECALLED + 4 * DELTA] = {};
    UNROLL for (int r = 0; r < ROWS; r++) {
      sums[OVERLAP] += q[r] * k[r];
      UNROLL for (int c = 0; c < 4; c++) {
        state[r][c] *= decay;
        sums[QUERIED + c] += q[r] * state[r][c];
        if constexpr (DELTA) sums[RECALLED * DELTA + c] += k[r] * state[r][c];
      }
    }
    if (token) __syncthreads();  // the last token's sums have been read
    sum_down(sums);
    float output[4];
    UNROLL for (int c = 0; c < 4; c++) {
      const float written = DELTA ? beta * (v[c] - sums[RECALLED * DELTA + c]) : v[c];
      UNROLL for (int r = 0; r < ROWS; r++) state[r][c] += k[r] * written;
      output[c] = shape.scale * (sums[QUERIED + c] + sums[OVERLAP] * written);
    }
    if (is_top)
      arrays.o.tokens(at, at.head, at.n)
          .store(token, column, uint2{pack(output[0], output[1]), pack(output[2], output[3])});
  }

  UNROLL for (int r = 0; r < ROWS; r++)
    arrays.last_state.part(at, 0, HEAD_DIM)
        .store(row + r, column, float4{state[r][0], state[r][1], state[r][2], state[r][3]});
}
