// The delta rule within a chunk. Each token corrects what the earlier ones wrote, which is a
// triangular system. One warp inverts it, in registers:
//
//   T = (I + A)^-1 diag(beta),  where A[i, j] = beta[i] (k[i] . k[j]) decay(j to i) for j < i
//
// It needs no state, so all chunks are solved at once and the scan is left with GEMMs alone.
#include "linear.cuh"

constexpr int SIDE = CHUNK / 16;  // in pieces of 16 x 16
using Piece = Fragment<16>;

// The inverse is built in fp16 whatever the inputs are: its entries are near 1, and bf16 is coarse.
struct HalfPiece { u32 x[4]; };

DEVICE HalfPiece to_half(const Piece& from) {
  HalfPiece to;
  UNROLL for (int i = 0; i < 4; i++)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;"
        : "=r"(to.x[i]) : "f"(from.x[i / 2][i % 2 * 2 + 1]), "f"(from.x[i / 2][i % 2 * 2]));
  return to;
}

// c + a * b^T. Both operands lie in the registers as a result does, so nothing is ever shuffled.
DEVICE Piece times_transposed(const HalfPiece& a, const HalfPiece& b, Piece c = {}) {
  UNROLL for (int j = 0; j < 2; j++)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x[j][0]), "+f"(c.x[j][1]), "+f"(c.x[j][2]), "+f"(c.x[j][3])
        : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b.x[j]), "r"(b.x[j + 2]));
  return c;
}

// Inverts I - `lower`, and gives the transpose too. Each round joins pairs of inverted squares on
// the diagonal into squares twice as wide. Unlike a power series, that stays exact for equal keys.
DEVICE void invert(const Piece& lower, Piece& inverse, Piece& transposed) {
  inverse.each([](float& x, int half, int column) { x = column == quad() + 8 * half; });
  transposed = inverse;
  UNROLL for (int width = 1; width < 16; width *= 2) {
    Piece joining = lower;
    joining.each([&](float& x, int half, int column) {
      x = (column ^ quad() + 8 * half) / width == 1 ? x : 0.f;
    });
    const HalfPiece old = to_half(inverse);
    const HalfPiece step = to_half(times_transposed(to_half(transposed), to_half(joining)));
    inverse = times_transposed(old, step, inverse);
    transposed = times_transposed(step, old, transposed);
  }
}

// The lower pieces of K K^T. A sum does not mind the order of its terms, so each lane loads 16
// bytes of a row straight into its operands.
DEVICE void multiply_keys(Piece (&products)[SIDE][SIDE], const Matrix<2>& keys) {
  UNROLL for (int column = 0; column < HEAD_DIM; column += 32) {
    u32 x[2][SIDE][4];
    UNROLL for (int i = 0; i < SIDE; i++)
      UNROLL for (int half = 0; half < 2; half++) {
        const uint4 own = keys.load<uint4>(16 * i + 8 * half + quad(), column + 8 * lane_in_quad());
        x[0][i][half] = own.x, x[0][i][half + 2] = own.y;
        x[1][i][half] = own.z, x[1][i][half + 2] = own.w;
      }
    UNROLL for (int k = 0; k < 2; k++)
      UNROLL for (int i = 0; i < SIDE; i++)
        UNROLL for (int j = 0; j <= i; j++)
          UNROLL for (int half = 0; half < 2; half++)
            mma(products[i][j].x[half], x[k][i], x[k][j][half], x[k][j][half + 2]);
  }
}

KERNEL linear_solve(const Recurrence shape, const Arrays arrays) {
  __shared__ __align__(8) float sums[CHUNK], betas[CHUNK];
  const Place at = begin_work(shape);
  const int token = at.tile * CHUNK;
  auto own_two = [&](const Array<4, 1, STRIDED>& gates) {
    const Matrix<4> from = gates.tokens(at, at.head, at.n).from(token + 2 * lane(), 0);
    return float2{from.load<float>(0, 0), from.load<float>(1, 0)};
  };
  const float2 g = own_two(arrays.g), beta = own_two(arrays.beta);
  Piece lower[SIDE][SIDE] = {};
  multiply_keys(lower, arrays.k.tokens(at, at.kv_head, at.n).from(token, 0));
  const float2 own = running_sums(g);
  sums[2 * lane()] = own.x, sums[2 * lane() + 1] = own.y;
  betas[2 * lane()] = beta.x, betas[2 * lane() + 1] = beta.y;
  __syncwarp();

  HalfPiece above[SIDE][SIDE];  // the transposes of the inverse's pieces in earlier rows
  UNROLL for (int i = 0; i < SIDE; i++) {
    UNROLL for (int j = 0; j <= i; j++)
      lower[i][j].each([&](float& x, int half, int own_column) {
        const int row = 16 * i + quad() + 8 * half, column = 16 * j + own_column;
        const float entry = -betas[row] * x * exp2_fast(sums[row] - sums[column]);
        x = j < i || column < row ? entry : 0.f;
      });
    Piece pieces[SIDE] = {}, transposed;
    invert(lower[i][i], pieces[i], transposed);
    above[i][i] = to_half(transposed);
    const HalfPiece diagonal = to_half(pieces[i]);
    UNROLL for (int j = 0; j < i; j++) {  // forward substitution, a piece at a time
      Piece sum = {};
      UNROLL for (int k = j; k < i; k++)
        sum = times_transposed(above[k][j], to_half(lower[i][k]), sum);
      pieces[j] = times_transposed(diagonal, to_half(sum));
      above[i][j] = to_half(times_transposed(to_half(sum), diagonal));
    }
    Fragment<CHUNK> rows;
    UNROLL for (int j = 0; j < CHUNK / 8; j++)
      UNROLL for (int e = 0; e < 4; e++)
        rows.x[j][e] = j / 2 > i ? 0.f
                       : pieces[j / 2].x[j % 2][e] * betas[8 * j + 2 * lane_in_quad() + e % 2];
    store(arrays.t.tokens(at, at.head, at.n), token + 16 * i, 0, rows);
  }
}
