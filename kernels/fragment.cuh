// Sixteen rows of a matrix, spread over the registers of one warp as the tensor cores want them.
//
// In each block of 8 columns, lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8. So a
// row lives in one "quad" of four neighbouring lanes. mma.sync and wgmma agree on this.
#pragma once
#include "global.cuh"

DEVICE int quad() { return lane() / 4; }
DEVICE int lane_in_quad() { return lane() % 4; }

// The result of a GEMM, in fp32.
template <int COLUMNS>
struct Fragment {
  float x[COLUMNS / 8][4];

  // Calls f(value, half, column) on each of this lane's values. Its row is quad() + 8 * half.
  template <class F>
  DEVICE void each(F f) {
    UNROLL for (int j = 0; j < COLUMNS / 8; j++)
      UNROLL for (int e = 0; e < 4; e++) f(x[j][e], e / 2, 8 * j + 2 * lane_in_quad() + e % 2);
  }
  // Calls f(value, the value at the same place in `other`).
  template <class F>
  DEVICE void each_with(const Fragment& other, F f) {
    UNROLL for (int j = 0; j < COLUMNS / 8; j++)
      UNROLL for (int e = 0; e < 4; e++) f(x[j][e], other.x[j][e]);
  }
  DEVICE void clear() { each([](float& value, int, int) { value = 0.f; }); }
  DEVICE void scale(float upper, float lower) {
    each([&](float& value, int half, int) { value *= half ? lower : upper; });
  }
};

// Some columns of one of a lane's two rows: a bit for each column that the lane holds.
using Columns = u64;

// Those from `first` up to `stop`, in a fragment of COLUMNS.
template <int COLUMNS>
DEVICE Columns columns_between(int first, int stop) {
  auto from = [](int column) {
    const int own = max(0, min(column - 2 * lane_in_quad(), COLUMNS));
    Columns bits;  // unlike in C++, a shift by 64 gives 0
    asm("shl.b64 %0, -1, %1;" : "=l"(bits) : "r"((own >> 3) * 2 + min(own & 7, 2)));
    return bits;
  };
  return from(first) & ~from(stop);
}

template <int COLUMNS>
DEVICE void keep_only(Fragment<COLUMNS>& s, const Columns (&kept)[2], float otherwise) {
  UNROLL for (int half = 0; half < 2; half++)
    UNROLL for (int bit = 0; bit < COLUMNS / 4; bit++)
      if (!(u32(kept[half] >> bit / 32 * 32) & 1u << bit % 32))
        s.x[bit / 2][2 * half + bit % 2] = otherwise;
}

// The left operand of a GEMM, in 16-bit pairs.
template <int COLUMNS>
struct Operand { u32 x[COLUMNS ? COLUMNS / 16 : 1][4]; };

// Rounds one GEMM's result to be the next one's operand. No value changes lanes, which is why
// the probabilities never have to leave the registers.
template <int COLUMNS>
DEVICE void round_to_operand(Operand<COLUMNS>& out, const Fragment<COLUMNS>& in) {
  UNROLL for (int j = 0; j < COLUMNS / 8; j++) {
    out.x[j / 2][j % 2 * 2] = pack(in.x[j][0], in.x[j][1]);
    out.x[j / 2][j % 2 * 2 + 1] = pack(in.x[j][2], in.x[j][3]);
  }
}

template <int COLUMNS>
DEVICE void widen(Fragment<COLUMNS>& out, const Operand<COLUMNS>& in) {
  UNROLL for (int j = 0; j < COLUMNS / 8; j++)
    UNROLL for (int half = 0; half < 2; half++) {
      const float2 pair = unpack(in.x[j / 2][j % 2 * 2 + half]);
      out.x[j][2 * half] = pair.x, out.x[j][2 * half + 1] = pair.y;
    }
}

// Applies the soft cap to an unscaled score, and returns the cap's slope there.
DEVICE float cap_score(float& score, const Shape& shape) {
  const float cap = __fdividef(shape.softcap, shape.scale), inverse = __fdividef(1.f, cap);
  float share;
  asm("tanh.approx.f32 %0, %1;" : "=f"(share) : "f"(score * inverse));
  score = share * cap;
  return fmaf(-share, share, 1.f);
}

// The same for a tile in the backward pass, whose slopes then scale the `gradient`.
template <int N>
DEVICE void cap_scores(Fragment<N>& s, Fragment<N>& gradient, const Shape& shape) {
  UNROLL for (int j = 0; j < N / 8; j++)
    UNROLL for (int e = 0; e < 4; e++) gradient.x[j][e] *= cap_score(s.x[j][e], shape);
}

// The value of the lane whose number differs from this one's by the bit `distance`.
DEVICE float from_neighbour(float value, int distance) {
#if WITHOUT_SHUFFLES  // an ablation: go through shared memory instead
  __shared__ volatile float exchange[THREADS];
  __syncwarp();
  exchange[threadIdx.x] = value;
  __syncwarp();
  return exchange[threadIdx.x ^ distance];
#else
  return __shfl_xor_sync(ALL_LANES, value, distance);
#endif
}

// Reductions over LANES neighbouring lanes. Each of them gets the result.
template <int LANES>
DEVICE float max_over(float value) {
  UNROLL for (int i = 1; i < LANES; i *= 2) value = fmaxf(value, from_neighbour(value, i));
  return value;
}

template <int LANES>
DEVICE float sum_over(float value) {
  UNROLL for (int i = 1; i < LANES; i *= 2) value += from_neighbour(value, i);
  return value;
}

// Transposes a 4x4 matrix that has one row in each lane of a quad.
DEVICE void transpose_in_quad(u32 (&x)[4]) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = lane() & bit;
    UNROLL for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? x[i] : x[i + bit], bit);
      x[i] = upper ? received : x[i];
      x[i + bit] = upper ? x[i + bit] : received;
    }
  }
}

// Stores one of this lane's two rows in 16 bits, from (row, column) on. The lanes of a quad first
// trade values, so that each writes 16 bytes in a row and not 4.
template <class Rows, int COLUMNS>
DEVICE void store_row(const Rows& to, int row, int column, const Fragment<COLUMNS>& from,
                      int half) {
  UNROLL for (int j = 0; j < COLUMNS / 8; j += 4) {
    u32 x[4] = {};
    UNROLL for (int i = 0; i < 4 && j + i < COLUMNS / 8; i++)
      x[i] = pack(from.x[j + i][2 * half], from.x[j + i][2 * half + 1]);
    transpose_in_quad(x);
    to.store(row, column + 8 * (j + lane_in_quad()), uint4{x[0], x[1], x[2], x[3]});
  }
}

// In fp32, a quad already holds a whole 32-byte sector.
template <int COLUMNS>
DEVICE void store_row(const Matrix<4>& to, int row, int column, const Fragment<COLUMNS>& from,
                      int half) {
  UNROLL for (int j = 0; j < COLUMNS / 8; j++)
    to.store(row, column + 8 * j + 2 * lane_in_quad(),
             float2{from.x[j][2 * half], from.x[j][2 * half + 1]});
}

// Stores a fragment with its corner at (row, column).
template <int BYTES, int COLUMNS>
DEVICE void store(const Matrix<BYTES>& to, int row, int column, const Fragment<COLUMNS>& from) {
  UNROLL for (int half = 0; half < 2; half++)
    store_row(to, row + quad() + 8 * half, column, from, half);
}

template <int COLUMNS>
DEVICE void load(Fragment<COLUMNS>& to, const Matrix<4>& from, int row) {
  UNROLL for (int half = 0; half < 2; half++)
    UNROLL for (int j = 0; j < COLUMNS / 8; j++) {
      const float2 pair = from.load<float2>(row + quad() + 8 * half, 8 * j + 2 * lane_in_quad());
      to.x[j][2 * half] = pair.x;
      to.x[j][2 * half + 1] = pair.y;
    }
}
