// A paged K or V for flash3.cu. TMA fetches a page at a time if it can: a smaller one than the
// swizzle's 8 rows takes too many requests, and a sequence's last page may end in NaNs that
// nobody wrote. Such tiles are gathered by threads, which is slower.
#pragma once
#include "hopper.cuh"
#include "pages.cuh"

constexpr int GATHERING_WARPS = 2;

template <int COLUMNS>
struct PagedInput {
  MappedTensor<2, COLUMNS> mapped;  // with pages for sequences, and boxes of PAGE_BOX rows
  Tensor<2, COLUMNS> pool;

  // Every thread of the warps calls this, and arrives at `full`.
  template <class P>
  DEVICE void load(P& tile, Barrier& full, const Pages& pages, const WorkTile& work,
                   int own_warp) const {
    if (PAGE_BOX % 8 || pages.first_key + TILE_K > work.n_kv) {
      pages.gather<GATHERING_WARPS>(tile, pool, work, own_warp);
    } else {
      constexpr int STEP = GATHERING_WARPS * PAGE_BOX;
      NO_UNROLL for (int row = own_warp * PAGE_BOX; row < TILE_K; row += STEP) {
        const u32 token = pages.skipped() + row, entry = token / Pages::TOKENS;
        const auto page = mapped.page(work, pages.look_up(entry, entry));
        if (elected()) page.template load_rows<PAGE_BOX>(tile, row, full, token % Pages::TOKENS);
      }
      __syncwarp();
    }
    full.arrive_after_copies();
  }
};
