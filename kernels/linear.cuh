// What the kernels of linear attention share: their arguments, a block's place, and the gates.
// iosim/algorithms/linear/ lays out their launches. docs/linear-and-top-k.md has the recurrence.
//
//   DECAYS, DELTA     the state shrinks by exp(g) at each token; the rule is the delta rule
//   READS_STATE       the launch starts from a stored state, and not from zero
//   OUTPUTS, SNAPSHOTS, TRANSITION   which scan this is: see linear_scan.cuh
//   USES_WGMMA        the GEMMs are Hopper's, and not mma.sync
//   TILE_Q, TILE_K    columns of the state in a block, and tokens in a chunk
#pragma once
#include "divisor.cuh"
#include "fragment.cuh"

constexpr int CHUNK = 64;
constexpr float LOG2_E = 1.4426950408889634f;

// If lengths differ, the host lists one head's tiles, with where each sequence lies.
struct ListedTile { int sequence, tile, first_token, n, first_chunk; };

// A kernel's first argument. iosim/gpu/linear/launch.py fills in both.
struct Recurrence {
  const ListedTile* listed;
  Divisor splits, heads_per_group, tiles, heads, group;
  int n, segments;
  float scale;
};

struct Place : ListedTile { int head, kv_head, split; };

// From slowest to fastest, blocks count through groups of heads, tiles, a group's heads and splits.
DEVICE Place begin_work(const Recurrence& shape) {
  __builtin_assume(threadIdx.x < THREADS);
  u32 index = blockIdx.x;
  const int split = SPLIT ? shape.splits.take(index) : 0;
  const int in_group = shape.heads_per_group.take(index), tile = shape.tiles.take(index);
  u32 sequence = index * shape.heads_per_group.value + in_group;
  const int head = shape.heads.take(sequence);
  ListedTile own = {int(sequence), tile, 0, shape.n, 0};
  if (shape.listed) own = shape.listed[tile];
  follow_previous_launch();
  return {own, head, int(shape.group.quotient(head)), split};
}

// Strides are in bytes. Where sequences are packed along the rows or the parts, theirs is 0. Only
// the caller's tokens may have gaps between their rows.
constexpr bool STRIDED = true;

template <int BYTES, int COLUMNS, bool HAS_GAPS = false>
struct Array {
  char* data;
  i64 part_bytes, sequence_bytes, head_bytes, row_bytes;
  u64* tally;

  DEVICE Matrix<BYTES> matrix(const Place& at, int head, int part, int first_row, int rows) const {
    const i64 offset = part * part_bytes + at.sequence * sequence_bytes + head * head_bytes;
    const i64 stride = HAS_GAPS ? row_bytes : COLUMNS * BYTES;
    return {data + offset + first_row * stride, stride, rows, COLUMNS, tally};
  }
  // A row for each of the sequence's tokens before `stop`.
  DEVICE Matrix<BYTES> tokens(const Place& at, int head, int stop) const {
    return matrix(at, head, 0, at.first_token, stop);
  }
  DEVICE Matrix<BYTES> part(const Place& at, int number, int rows) const {
    return matrix(at, at.head, number, 0, rows);
  }
};

// A kernel's second argument. Those that its launch does not move are null. The caller's states
// are d x d_v, and all others are transposed, as the registers hold them.
struct Arrays {
  Array<2, HEAD_DIM, STRIDED> q, k;
  Array<2, VALUE_DIM, STRIDED> v, u, o;  // u: what the delta rule writes in place of v
  Array<4, 1, STRIDED> g, beta;
  Array<2, CHUNK> t;  // for each chunk, the matrix that linear_solve.cu makes
  Array<4, VALUE_DIM> first_state, last_state;
  Array<2, HEAD_DIM> snapshots;  // the state before each chunk
  // A segment takes a state S to S * decay + S * transition + sum.
  Array<4, HEAD_DIM> sums, starts;
  Array<4, 1> decays;
  Array<2, HEAD_DIM> transitions;
};

// A load that several threads make. The hardware serves them together, so one of them counts it.
template <class Vector, int BYTES>
DEVICE Vector load_together(const Matrix<BYTES>& from, int row, int column, bool counts) {
  if (row >= from.rows || column >= from.columns) return {};
  count(from.tally, LOADED, counts * int(sizeof(Vector) / BYTES));
  return *reinterpret_cast<const Vector*>(from.at(row, column));
}

// The sums of a chunk's g up to each token, to base 2, of which each lane has two. Every decay is 2
// to a difference of these that is at most 0, so none overflows. A gate below 2^-64 only wipes the
// state. It is raised to that, which keeps the sums' precision, and lets a caller write -inf.
DEVICE float2 running_sums(float2 g) {
  auto to_base_2 = [](float x) { return x * LOG2_E < -64.f ? -64.f : x * LOG2_E; };
  const float first = to_base_2(g.x);
  float sum = first + to_base_2(g.y);
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const float before = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane() >= distance) sum += before;
  }
  const float before = __shfl_up_sync(ALL_LANES, sum, 1);
  return {lane() ? before + first : first, sum};
}

template <int COLUMNS>
DEVICE Operand<COLUMNS> rounded(const Fragment<COLUMNS>& from) {
  Operand<COLUMNS> operand;
  round_to_operand(operand, from);
  return operand;
}
