// Which piece of work a block does, and which scores the mask hides. This is the device's own
// reading of a launch in iosim/core/launch.py; the tallying builds show that the two agree.
//
//   KEY_OUTER       a work tile holds a key tile and loops over query tiles, not the reverse
//   SKIPS_MASKED    it loops only over tiles that the mask touches
//   REVERSED        it takes those from last to first
//   LISTED          lengths differ, so the host lists the work tiles
//   SLICES          work tiles that share a tile's columns, SLICE_WIDTH to each
//   SPLIT           several work tiles share the iterations of one outer tile
//   JOINED          those merge their results themselves: see cluster.cuh
//   HEADS_PER_TILE  query heads that one work tile serves
//   MASK_BLOCK      the block size of a block-sparse mask, or 0 if there is none
//   MASK_FUNCTION   the host has evaluated a mask function: see scores.cuh
//   RANGES          in place of a band, each query and each key has a range of its own
#pragma once
#include "divisor.cuh"

// If lengths differ, the host lists one head's work tiles, with where each sequence lies in the
// packed rows. Partial results have rows only for the sequences that this launch serves.
struct Listed {
  int sequence, tile, split;
  int splits;  // of its tile, or in a launch that combines them, how many there were
  int first_query, n, first_key, n_kv, first_partial;
};

// A kernel's first argument. iosim/gpu/arguments.py fills it in.
struct Shape {
  const Listed* listed;       // in starting order
  const int* list_starts;     // with a sparse mask: where each outer tile's entries start in `list`
  const int2* list;           // an inner tile, and its pattern's number or -1 if it is kept whole
  const void* mask;           // a block mask row by row, or a function's patterns
  int sequence_lists, head_lists;  // the strides of list_starts, or 0 if all have the same mask
  // What a work tile's number is counted in. A unit is the heads of one work tile, and the units of
  // the whole batch take turns in groups, of which the last may be smaller.
  Divisor splits, tiles_per_group, units_per_group, units_in_last_group, units_per_sequence;
  Divisor shares, cuts;       // splits share out the heads under a key tile, and then cut the loop
  Divisor group;              // query heads for each KV head
  int n, n_kv, heads;
  int causal, window, top_left;  // window: 0 for none
  int outer_tiles, last_tile_first, work_tiles;  // a listed split counts as an outer tile
  int last_group;
  int parts;                  // partial results to combine
  int counter;                // which one persistent blocks draw their work tiles from
  float scale, scale_log2;    // 1/sqrt(d), and that times log2(e)
  float value_scale;          // what V's stored numbers must be multiplied by
  float softcap;
  const float* sinks;         // a logit for each head
  const int* pages;           // the page table: see pages.cuh
  i64 sequence_pages;         // its stride
  u64 *pages_tally, *cluster_tally;
#if RANGES
  const int* ranges;          // see Range
#endif
};

struct WorkTile : Listed {
  int head, kv_head, slice;
  int left, right;   // query i sees the keys from i + left to i + right
  int first, tiles;  // its inner tiles, or its entries of the list
  int iters;         // one for each of those, and under a key tile for each head
};

// An iteration's inner tile and head (from the work tile's first), whether it hides any score, and
// whether those are only the scores of keys past the last.
struct Iteration { int tile, head, pattern; bool masked, only_ragged; };

constexpr bool HAS_LIST = SKIPS_MASKED && (MASK_BLOCK || MASK_FUNCTION);

// The position of query 0 among the keys.
DEVICE int diagonal(const Shape& shape, const WorkTile& work) {
  return shape.top_left ? 0 : work.n_kv - work.n;
}

constexpr int OUTER_TILE = KEY_OUTER ? TILE_K : TILE_Q;
constexpr int INNER_TILE = KEY_OUTER ? TILE_Q : TILE_K;
// Under a key tile the heads take turns. In a query tile they are packed, and share each iteration.
constexpr int HEADS_IN_TURN = KEY_OUTER ? HEADS_PER_TILE : 1;

// The keys that a query sees, or for a row OF_KEYS the queries that see it, before any block mask.
// It may be empty.
template <bool OF_KEYS>
struct Range {
  int first, stop;
  DEVICE Range(const Shape& shape, const WorkTile& work, int row) {
#if RANGES
    // Each sequence has all its firsts, then all its stops. Neither ever falls from one row to the
    // next, so a tile's first and last rows tell what any of its rows sees, and what all do.
    const int rows = OF_KEYS ? shape.n_kv : shape.n;
    const int* own = shape.ranges + (2 * i64(work.sequence) * rows + min(row, rows - 1));
    first = own[0], stop = own[rows];
#else
    first = OF_KEYS ? row - work.right : row + work.left;
    stop = OF_KEYS ? row - work.left + 1 : min(row + work.right + 1, work.n_kv);
#endif
  }
  DEVICE bool contains(int index) const { return index >= first && index < stop; }
};

// Sets the work tile's inner tiles, iterations and heads, from work.tile and work.split.
DEVICE void find_iters(const Shape& shape, WorkTile& work) {
  const int outer_length = KEY_OUTER ? work.n_kv : work.n;
  int from = 0, to = KEY_OUTER ? work.n : work.n_kv;
#if RANGES
  follow_previous_launch();  // which may have written the ranges
  const Range<KEY_OUTER> top(shape, work, work.tile * OUTER_TILE);
  const Range<KEY_OUTER> bottom(shape, work, work.tile * OUTER_TILE + OUTER_TILE - 1);
  from = max(from, top.first), to = min(to, bottom.stop);
  work.left = bottom.first, work.right = top.stop;  // here, what all its rows see
#else
  if (SKIPS_MASKED) {
    const int start = work.tile * OUTER_TILE, stop = min(start + OUTER_TILE, outer_length);
    from = max(from, start + (KEY_OUTER ? -work.right : work.left));
    to = min(to, stop + (KEY_OUTER ? -work.left : work.right));
  }
#endif
  int first = u32(from) / INNER_TILE, count = to > from ? u32(to - 1) / INNER_TILE + 1 - first : 0;
  if (HAS_LIST) {
    const int* starts = shape.list_starts + work.sequence * shape.sequence_lists +
                        work.head / HEADS_PER_TILE * shape.head_lists + work.tile;
    first = starts[0], count = starts[1] - first;
  }
  int heads = HEADS_IN_TURN;
  if (SPLIT) {
    u32 own = work.split;
    if (HEADS_IN_TURN > 1) {
      heads = shape.shares.quotient(heads);
      work.head += shape.shares.take(own) * heads;
    }
    constexpr bool IS_UNEVEN = LISTED && !KEY_OUTER;  // each sequence has its own number of splits
    const u32 cuts = IS_UNEVEN ? work.splits : shape.cuts.value;
    auto over_cuts = [&](u32 x) { return IS_UNEVEN ? x / cuts : shape.cuts.quotient(x); };
    // count * i / cuts, in a form that cannot overflow.
    const u32 each = over_cuts(count), rest = count - each * cuts;
    auto cut = [&](u32 i) { return each * i + over_cuts(rest * i); };
    first += cut(own), count = cut(own + 1) - cut(own);
  }
  work.first = first, work.tiles = count, work.iters = count * heads;
}

// Work tile number `index`. From slowest to fastest, it counts through groups of heads, outer
// tiles, the heads of a group, splits and slices.
DEVICE void find_work(const Shape& shape, u32 index, WorkTile& work) {
  work.slice = index % SLICES, index /= SLICES;
  const int split = SPLIT ? shape.splits.take(index) : 0;
  u32 in_group = shape.tiles_per_group.take(index);
  const bool is_last = index == shape.last_group;
  const Divisor units = is_last ? shape.units_in_last_group : shape.units_per_group;
  u32 unit = index * shape.units_per_group.value + units.take(in_group);
  work.head = shape.units_per_sequence.take(unit) * HEADS_PER_TILE;

  const int sequence = unit, splits = SPLIT ? shape.splits.value : shape.parts;
  const int tile = shape.last_tile_first ? shape.outer_tiles - 1 - in_group : in_group;
  Listed& own = work;
  if (LISTED) own = shape.listed[in_group];
  else own = {sequence, tile, 0, splits, 0, shape.n, 0, shape.n_kv, 0};
  work.split = SPLIT ? work.split + split : 0;
  // A work tile in shared memory need not stay in registers, nor what follows from its lengths.
  asm volatile("" ::: "memory");
  work.right = shape.causal ? diagonal(shape, work) : work.n_kv - 1;
  work.left = shape.window ? max(work.right - shape.window + 1, 1 - work.n) : 1 - work.n;
  asm volatile("" ::: "memory");
  work.kv_head = shape.group.quotient(work.head);
  find_iters(shape, work);
}

// The block's one work tile, once its inputs may be read.
DEVICE WorkTile begin_work(const Shape& shape) {
  WorkTile work;
  find_work(shape, blockIdx.x, work);
  follow_previous_launch();
  return work;
}

// The same in shared memory, for kernels whose accumulators need all the registers.
DEVICE const WorkTile& begin_shared_work(const Shape& shape) {
  __shared__ WorkTile work;
  if (threadIdx.x == 0) find_work(shape, blockIdx.x, work);
  __syncthreads();
  follow_previous_launch();
  return work;
}

DEVICE Iteration find_iter(const Shape& shape, const WorkTile& work, int iter) {
  const int head = HEADS_IN_TURN > 1 ? u32(iter) / work.tiles : 0;
  const int step = iter - head * work.tiles;
  int tile = work.first + (REVERSED ? work.tiles - 1 - step : step);
  bool masked = MASK_BLOCK;
  if (HAS_LIST) {
    const int2 entry = shape.list[tile];
    tile = entry.x, masked = entry.y >= 0;
    if (MASK_FUNCTION) return {tile, head, entry.y, masked};  // its patterns hold the band too
  }
  const int query = (KEY_OUTER ? tile : work.tile) * TILE_Q;
  const int key = (KEY_OUTER ? work.tile : tile) * TILE_K;
#if RANGES
  masked |= tile * INNER_TILE < work.left || (tile + 1) * INNER_TILE > work.right;
#else
  masked |= key + TILE_K - 1 > query + work.right;
  masked |= key < min(query + TILE_Q, work.n) - 1 + work.left;
#endif
  return {tile, head, 0, masked || key + TILE_K > work.n_kv, !masked};
}

DEVICE bool block_is_kept(const Shape& shape, int query, int key) {
#if MASK_BLOCK
  if (query >= shape.n || key >= shape.n_kv) return false;
  const i64 columns = ceil_div(shape.n_kv, MASK_BLOCK);
  return static_cast<const u8*>(shape.mask)[query / MASK_BLOCK * columns + key / MASK_BLOCK];
#else
  return true;
#endif
}
