// A paged KV cache. A sequence's keys and values lie in pages of PAGE_SIZE tokens, anywhere in a
// pool, and its row of the page table says where. So a tile is gathered row by row.
#pragma once
#include "global.cuh"

constexpr bool PAGED = PAGE_SIZE > 0;

// The entries of the page table for one tile of keys. Each warp holds them all, one to a lane.
struct Pages {
  static constexpr u32 TOKENS = PAGED ? PAGE_SIZE : 1, WORDS = (PAGES_PER_TILE + 31) / 32;
  static constexpr bool ALIGNED = TILE_K % TOKENS == 0;
  int entries[WORDS], first_key;

  // The SM's cache serves all its warps with one read, so only the `counted` one counts it.
  DEVICE void load(const Shape& shape, const WorkTile& work, int iter, bool counted) {
    if (!PAGED || iter >= work.iters) return;
    first_key = find_iter(shape, work, iter).tile * TILE_K;
    const int* table = shape.pages + work.sequence * shape.sequence_pages;
    UNROLL for (int i = 0, entry = lane(); i < WORDS; i++, entry += 32) {
      if (entry >= PAGES_PER_TILE) continue;
      entries[i] = table[min(first_key / TOKENS + entry, (work.n_kv - 1) / TOKENS)];
      count(shape.pages_tally, LOADED, counted);
    }
  }

  // Where a row of the tile lies in its page. The tile may start in the middle of one.
  DEVICE u32 token(u32 row) const { return row + (ALIGNED ? 0 : first_key % TOKENS); }
  DEVICE u32 place_of(u32 row) const { return token(row) % TOKENS; }

  // Each lane asks for the page of one row, a few past `warps_row`.
  DEVICE u32 page_of(u32 row, u32 warps_row) const {
    const int least = token(warps_row) / TOKENS;
    int offered = entries[0];
    UNROLL for (int i = 1; i < WORDS; i++)
      if (32 * (i - 1) + (ALIGNED ? 31 : lane()) < least) offered = entries[i];
    return __shfl_sync(ALL_LANES, offered, token(row) / TOKENS);
  }

  // WARPS warps start to copy the tile. Eight neighbouring lanes take a cache line of one row.
  template <int WARPS, int UNROLLED = TILE_K, class T, int BYTES, int COLUMNS>
  DEVICE void gather(const T& tile, const Tensor<BYTES, COLUMNS>& pool,
                     const WorkTile& work) const {
    constexpr int LANES = T::CHUNKS < 8 ? T::CHUNKS : 8, STEP = WARPS * 32 / LANES;  // rows
    const u32 thread = unhoisted(threadIdx.x) % (32 * WARPS), own_row = thread / LANES;
    const u32 warps_row = thread / 32 * (32 / LANES);
    const int own_chunk = thread % LANES, rows_left = work.n_kv - first_key - own_row;
    const char* head = pool.data + work.kv_head * pool.head_bytes + 16 * own_chunk;
    asm volatile("" : "+l"(head));  // or each row adds those terms up again
#pragma unroll UNROLLED
    for (int row = 0; row < TILE_K; row += STEP) {
      const char* token = head + page_of(row + own_row, row + warps_row) * pool.batch_bytes +
                          place_of(row + own_row) * pool.row_bytes;
      UNROLL for (int chunk = 0; chunk < T::CHUNKS && row + own_row < TILE_K; chunk += LANES) {
        const int in_row = max(0, min(16, COLUMNS * BYTES - 16 * (chunk + own_chunk)));
        const int bytes = row < rows_left ? in_row : 0;
        count(pool.tally, LOADED, bytes / BYTES);
        copy_async(tile.at(row / 8 * 8, chunk, row % 8 + own_row, own_chunk), token + 16 * chunk,
                   bytes);
      }
    }
  }
};
