// What happens to a tile of scores before the softmax: a SOFTCAP, ALIBI's slopes, and the mask.
#pragma once
#include "fragment.cuh"

// This lane's two rows of a fragment: their queries, and their heads from the work tile's first.
struct Rows { int query[2], head[2]; };

DEVICE Rows rows_from(int first_query) {
  return {{first_query + quad(), first_query + quad() + 8}, {0, 0}};
}

// Sets hidden scores to -inf. The fragment's first column is the key `first_key`.
template <int N>
DEVICE void hide_scores(Fragment<N>& s, const Shape& shape, const WorkTile& work, Rows rows,
                        int first_key) {
  Columns kept[2];
  UNROLL for (int half = 0; half < 2; half++) {
    const Range<false> seen(shape, work, rows.query[half]);
    kept[half] = columns_between<N>(seen.first - first_key, seen.stop - first_key);
  }
  keep_only(s, kept, MINUS_INFINITY);
  s.each([&](float& score, int half, int column) {
    if (!block_is_kept(shape, rows.query[half], first_key + column)) score = MINUS_INFINITY;
  });
}

// A mask function comes as a pattern for each tile that it keeps in part: the Columns of each row
// and each lane of a quad.
struct Pattern {
  Columns kept[2];

  DEVICE Pattern(const Shape& shape, const WorkTile& work, Iteration iter, Rows rows) : kept{} {
    if (!MASK_FUNCTION || !iter.masked) return;
    UNROLL for (int half = 0; half < 2; half++) {
      const i64 row = (i64(iter.pattern) * HEADS_PER_TILE + rows.head[half] - work.tile) * TILE_Q;
      const u64* words = static_cast<const u64*>(shape.mask) + 4 * (row + rows.query[half]);
      if (rows.query[half] < work.n) kept[half] = words[lane_in_quad()];
    }
  }
};

// The slopes of Press et al. (2022).
DEVICE float alibi_slope(int head, int heads) {
  const int most = 1 << (31 - __clz(heads));
  return exp2f(-8.f * (head < most ? head + 1.f : head - most + 0.5f) / most);
}

// The scores are still unscaled, and stay so. They are the tile's from its key `offset` on.
template <int N>
DEVICE void change_scores(Fragment<N>& s, const Shape& shape, const WorkTile& work, Iteration iter,
                          Rows rows, const Pattern& pattern, int offset = 0) {
  const int first_key = iter.tile * TILE_K + offset;
  if (SOFTCAP) s.each([&](float& score, int, int) { cap_score(score, shape); });
  if (ALIBI) {
    float slope[2], distance[2];  // of this lane's first column
    UNROLL for (int half = 0; half < 2; half++) {
      slope[half] = __fdividef(alibi_slope(work.head + rows.head[half], shape.heads), shape.scale);
      distance[half] = rows.query[half] + diagonal(shape, work) - first_key - 2 * lane_in_quad();
    }
    s.each([&](float& score, int half, int column) {
      score -= slope[half] * fabsf(distance[half] - (column - 2 * lane_in_quad()));
    });
  }
  if (!iter.masked) return;
  if (!MASK_FUNCTION) return hide_scores(s, shape, work, rows, first_key);
  keep_only(s, {pattern.kept[0] >> offset / 4, pattern.kept[1] >> offset / 4}, MINUS_INFINITY);
}
