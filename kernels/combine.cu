// Merges the parts that a split launch left in global memory.
//
// The time is that of waiting for loads. So if the parts are many, PART_GROUPS groups of threads
// share them out, and merge at the end.
#include "parts.cuh"
#include "rows.cuh"

constexpr int AT_ONCE = 4;             // parts whose loads are in flight together
constexpr int PAIRS = 8 / PART_BYTES;  // of columns, in a thread's 16 bytes
constexpr int GROUP_THREADS = TILE_Q * D_V / 2 / PAIRS;
using Sum = Total<PAIRS>;

DEVICE float2 pair_of(const uint4& part, int i) {
  const u32 words[4] = {part.x, part.y, part.z, part.w};
  if (PART_BYTES == 2) return unpack(words[i]);
  return {__uint_as_float(words[2 * i]), __uint_as_float(words[2 * i + 1])};
}

DEVICE void absorb(Sum& total, const float (&log_sums)[AT_ONCE], uint4 (&outputs)[AT_ONCE]) {
  const float raised = total.largest_with(log_sums);
  // These two keep the compiler from putting a load after the wait for an earlier one.
  UNROLL for (uint4& part : outputs) part.x = unhoisted(part.x);
  if (raised == MINUS_INFINITY) return;
  total.raise(raised);
  UNROLL for (int i = 0; i < AT_ONCE; i++)
    total.add(log_sums[i], 1.f, [&](int j) { return pair_of(outputs[i], j); });
}

DEVICE void merge_groups(Sum& total, int group, int own) {
  __shared__ Sum totals[PART_GROUPS][GROUP_THREADS];
  totals[group][own] = total;
  __syncthreads();
  if (group > 0) return;
  float raised = total.largest;
  UNROLL for (int g = 1; g < PART_GROUPS; g++) raised = fmaxf(raised, totals[g][own].largest);
  total.raise(raised);
  UNROLL for (int g = 1; g < PART_GROUPS; g++) {
    const Sum& other = totals[g][own];
    total.add(other.largest, other.sum, [&](int j) { return other.o[j]; });
  }
}

KERNEL combine(const Shape shape, const Tensor<PART_BYTES, VALUE_DIM> o_part,
               const LogSums lse_part, const Tensor<2, VALUE_DIM> out, const LogSums lse) {
  const WorkTile work = begin_work(shape);
  const int group = PART_GROUPS > 1 ? threadIdx.x / GROUP_THREADS : 0;
  const int own = threadIdx.x - group * GROUP_THREADS;
  const auto [row, column] = own_columns<2 * PAIRS>(work, own);
  if (PART_GROUPS == 1 && (row >= work.n || own >= GROUP_THREADS)) return;

  Sum total = {MINUS_INFINITY};
  auto part_log_sums = lse_part.results<true>(work, 0, group).from(row, 0);
  auto part_outputs = o_part.results<true>(work, 0, group).from(row, column);
  for (int first = group; first < work.splits; first += PART_GROUPS * AT_ONCE) {
    float log_sums[AT_ONCE];
    uint4 outputs[AT_ONCE];
    UNROLL for (int i = 0, part = first; i < AT_ONCE; i++, part += PART_GROUPS) {
      const bool exists = part < work.splits;
      log_sums[i] = exists ? part_log_sums.broadcast(0, column == 0, 0.f) : MINUS_INFINITY;
      outputs[i] = exists ? part_outputs.load<uint4>(0, 0) : uint4{};
      part_log_sums.data += PART_GROUPS * lse_part.part_bytes;
      part_outputs.data += PART_GROUPS * o_part.part_bytes;
    }
    absorb(total, log_sums, outputs);
  }
  if (PART_GROUPS > 1) merge_groups(total, group, own);
  if (group > 0) return;
  total.store(shape.value_scale, out.queries(work), lse.statistics(work), row, column);
}
