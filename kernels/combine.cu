// Merges attention over separate ranges of keys. Each part's output is already normalised, and
// its weight is its sum of exponentials: this is the online softmax once more, over the parts.
//
// The time is that of waiting for loads. So if the parts are many, PART_GROUPS groups of threads
// share them out, and merge at the end.
#include "rows.cuh"

constexpr int AT_ONCE = 4;             // parts whose loads are in flight together
constexpr int PAIRS = 8 / PART_BYTES;  // of columns, in a thread's 16 bytes
constexpr int GROUP_THREADS = TILE_Q * D_V / 2 / PAIRS;

struct alignas(4 * PAIRS) Rounded { u32 pairs[PAIRS]; };

DEVICE float2 pair_of(const uint4& part, int i) {
  const u32 words[4] = {part.x, part.y, part.z, part.w};
  if (PART_BYTES == 2) return unpack(words[i]);
  return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
}

// The sums of the parts so far, and of their weights, over exp2(largest).
struct Total {
  float largest, sum;
  float2 o[PAIRS];

  DEVICE void raise(float raised) {
    const float shrink = exp2_fast(largest - or_zero(raised));
    UNROLL for (float2& pair : o) pair = {pair.x * shrink, pair.y * shrink};
    sum *= shrink, largest = raised;
  }
  template <class F>
  DEVICE void add(float log_weight, float own_sum, F pair) {
    const float weight = exp2_fast(log_weight - or_zero(largest));
    UNROLL for (int j = 0; j < PAIRS; j++)
      o[j] = {o[j].x + weight * pair(j).x, o[j].y + weight * pair(j).y};
    sum += weight * own_sum;
  }
};

DEVICE void merge_groups(Total& total, int group, int own) {
  __shared__ Total totals[PART_GROUPS][GROUP_THREADS];
  totals[group][own] = total;
  __syncthreads();
  if (group > 0) return;
  float raised = total.largest;
  UNROLL for (int g = 1; g < PART_GROUPS; g++) raised = fmaxf(raised, totals[g][own].largest);
  total.raise(raised);
  UNROLL for (int g = 1; g < PART_GROUPS; g++) {
    const Total& other = totals[g][own];
    total.add(other.largest, other.sum, [&](int j) { return other.o[j]; });
  }
}

KERNEL combine(const Shape shape, const Tensor<PART_BYTES, VALUE_DIM> o_part,
               const LogSums lse_part, const Tensor<2, VALUE_DIM> out, const LogSums lse) {
  const WorkTile work = find_work(shape, blockIdx.x);
  follow_previous_launch();
  const int group = PART_GROUPS > 1 ? threadIdx.x / GROUP_THREADS : 0;
  const int own = threadIdx.x - group * GROUP_THREADS;
  const auto [row, column] = own_columns<2 * PAIRS>(work, own);
  if (PART_GROUPS == 1 && (row >= work.n || own >= GROUP_THREADS)) return;

  Total total = {MINUS_INFINITY};
  auto part_log_sums = lse_part.results<true>(work, 0, group).from(row, 0);
  auto part_outputs = o_part.results<true>(work, 0, group).from(row, column);
  for (int first = group; first < work.splits; first += PART_GROUPS * AT_ONCE) {
    float log_sums[AT_ONCE], raised = total.largest;
    uint4 outputs[AT_ONCE];
    UNROLL for (int i = 0, part = first; i < AT_ONCE; i++, part += PART_GROUPS) {
      const bool exists = part < work.splits;
      log_sums[i] = exists ? part_log_sums.broadcast(0, column == 0, 0.f) : MINUS_INFINITY;
      outputs[i] = exists ? part_outputs.load<uint4>(0, 0) : uint4{};
      part_log_sums.data += PART_GROUPS * lse_part.part_bytes;
      part_outputs.data += PART_GROUPS * o_part.part_bytes;
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) raised = fmaxf(raised, log_sums[i]);
    // These two keep the compiler from putting a load after the wait for an earlier one.
    UNROLL for (uint4& part : outputs) part.x = unhoisted(part.x);
    if (raised == MINUS_INFINITY) continue;
    total.raise(raised);
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      total.add(log_sums[i], 1.f, [&](int j) { return pair_of(outputs[i], j); });
  }
  if (PART_GROUPS > 1) merge_groups(total, group, own);
  if (group > 0) return;

  const float factor = total.sum > 0.f ? shape.value_scale / total.sum : 0.f;
  Rounded rounded;
  UNROLL for (int j = 0; j < PAIRS; j++)
    rounded.pairs[j] = pack(total.o[j].x * factor, total.o[j].y * factor);
  out.queries(work).store(row, column, rounded);
  if (STORES_LSE && column == 0)
    lse.statistics(work).store(row, 0, or_zero(total.largest) + __log2f(total.sum));
}
