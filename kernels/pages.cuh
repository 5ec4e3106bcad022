// A paged KV cache. A sequence's keys and values lie in pages of PAGE_SIZE tokens, anywhere in a
// pool, and its row of the page table says where. So a tile is gathered row by row. TMA would
// need a request for every 128 bytes of a small page, and would bring a last page's unused rows.
#pragma once
#include "global.cuh"

constexpr bool PAGED = PAGE_SIZE > 0;

// The entries of the page table for one tile of keys. Each warp holds them all, one to a lane.
struct Pages {
  static constexpr u32 TOKENS = PAGED ? PAGE_SIZE : 1, WORDS = (PAGES_PER_TILE + 31) / 32;
  int entries[WORDS], first_key;

  // The SM's cache serves all its warps with one read, so only the `counted` one counts it.
  DEVICE void load(const Shape& shape, const WorkTile& work, int iter, bool counted) {
    if (!PAGED || iter >= work.iters) return;
    first_key = find_iter(shape, work, iter).tile * TILE_K;
    const int* table = shape.pages + work.sequence * shape.sequence_pages;
    UNROLL for (int i = 0, entry = lane(); i < WORDS; i++, entry += 32) {
      if (entry >= PAGES_PER_TILE) continue;
      entries[i] = __ldg(table + min(first_key / TOKENS + entry, (work.n_kv - 1) / TOKENS));
      count(shape.pages_tally, LOADED, counted);
    }
  }

  // Each lane asks for one entry, a few past `least`.
  DEVICE int look_up(u32 entry, int least) const {
    int offered = entries[0];
    UNROLL for (int i = 1; i < WORDS; i++)
      if (32 * (i - 1) + lane() < least) offered = entries[i];
    return __shfl_sync(ALL_LANES, offered, entry);
  }

  // WARPS warps start to copy the tile. Eight neighbouring lanes take a cache line of one row.
  template <int WARPS, class T, int BYTES, int COLUMNS>
  DEVICE void gather(const T& tile, const Tensor<BYTES, COLUMNS>& pool, const WorkTile& work,
                     int own_warp) const {
    constexpr int LANES = T::CHUNKS < 8 ? T::CHUNKS : 8, AT_ONCE = 32 / LANES;
    const u32 skipped = TILE_K % TOKENS ? first_key % TOKENS : 0;  // of the first page's tokens
    const int own_chunk = threadIdx.x % LANES, rows = work.n_kv - first_key;
    const char* head = pool.data + work.kv_head * pool.head_bytes + 16 * own_chunk;
    _Pragma("unroll 4") for (int pass = 0; pass < TILE_K; pass += WARPS * AT_ONCE) {
      const u32 first = pass + own_warp * AT_ONCE, row = first + lane() / LANES;
      if (TILE_K % (WARPS * AT_ONCE) && first >= TILE_K) break;
      const u32 page = look_up((skipped + row) / TOKENS, (skipped + first) / TOKENS);
      const char* token = head + page * pool.batch_bytes + (skipped + row) % TOKENS * pool.row_bytes;
      UNROLL for (int chunk = 0; chunk < T::CHUNKS; chunk += LANES) {
        const int left = COLUMNS * BYTES - 16 * (chunk + own_chunk);
        const int bytes = int(row) < rows ? max(0, min(16, left)) : 0;
        count(pool.tally, LOADED, bytes / BYTES);
        copy_async(tile.at(0, chunk, row, own_chunk), token + 16 * chunk, bytes);
      }
    }
  }
};
