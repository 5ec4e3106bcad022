// Merges attention over separate ranges of keys. Each part's output is already normalised, and
// its weight is its sum of exponentials: this is the online softmax once more, over the parts.
#include "rows.cuh"

constexpr int AT_ONCE = 8;              // parts whose loads are in flight together
constexpr int PAIRS = 8 / PART_BYTES;  // of columns, in a thread's 16 bytes

struct alignas(16) Columns {
  u32 words[4];
  DEVICE float2 pair(int i) const {
    if (PART_BYTES == 2) return unpack(words[i]);
    return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
  }
};

struct alignas(4 * PAIRS) Rounded { u32 pairs[PAIRS]; };

KERNEL combine(const Shape shape, const Tensor<PART_BYTES, VALUE_DIM> o_part,
               const LogSums lse_part, const Tensor<2, VALUE_DIM> out, const LogSums lse) {
  const WorkTile work = find_work(shape, blockIdx.x);
  follow_previous_launch();
  const auto [row, column] = own_columns<2 * PAIRS>(work);
  if (row >= work.n || threadIdx.x >= TILE_Q * D_V / 2 / PAIRS) return;

  float largest = MINUS_INFINITY, sum = 0.f;
  float2 o[PAIRS] = {};
  for (int first = 0; first < work.splits; first += AT_ONCE) {
    float log_sums[AT_ONCE];
    Columns outputs[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int part = first + i;
      const int source = part < work.splits ? row : work.n;  // past the last part, load nothing
      const Matrix<4> statistics = lse_part.results<true>(work, 0, part);
      log_sums[i] = statistics.broadcast(source, column == 0, MINUS_INFINITY);
      outputs[i] = o_part.results<true>(work, 0, part).load<Columns>(source, column);
    }
    float raised = largest;
    UNROLL for (int i = 0; i < AT_ONCE; i++) raised = fmaxf(raised, log_sums[i]);
    const float shrink = exp2_fast(largest - or_zero(raised));
    UNROLL for (float2& pair : o) pair = {pair.x * shrink, pair.y * shrink};
    sum *= shrink;
    largest = raised;
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const float weight = exp2_fast(log_sums[i] - or_zero(largest));
      UNROLL for (int j = 0; j < PAIRS; j++) {
        const float2 pair = outputs[i].pair(j);
        o[j] = {o[j].x + weight * pair.x, o[j].y + weight * pair.y};
      }
      sum += weight;
    }
  }

  const float factor = sum > 0.f ? shape.value_scale / sum : 0.f;
  Rounded rounded;
  UNROLL for (int j = 0; j < PAIRS; j++) rounded.pairs[j] = pack(o[j].x * factor, o[j].y * factor);
  out.queries(work).store(row, column, rounded);
  if (STORES_LSE && column == 0)
    lse.statistics(work).store(row, 0, or_zero(largest) + __log2f(sum));
}
