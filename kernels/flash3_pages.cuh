// A paged K or V for flash3.cu. TMA fetches a page at a time if it can: a smaller one than the
// swizzle's 8 rows takes too many requests, and a sequence's last page may end in NaNs that
// nobody wrote. Such tiles are gathered by a warp's threads, which is slower.
#pragma once
#include "hopper.cuh"
#include "pages.cuh"

template <int COLUMNS>
struct PagedInput {
  MappedTensor<2, COLUMNS> mapped;  // with pages for sequences, and boxes of PAGE_BOX rows
  Tensor<2, COLUMNS> pool;

  // A whole warp calls this, and each of its threads arrives at `full`.
  template <class P>
  DEVICE void load(P& tile, Barrier& full, const Pages& pages, const WorkTile& work) const {
    if constexpr (PAGE_BOX % 8) pages.gather<1>(tile, pool, work);
    else if (pages.first_key + TILE_K > work.n_kv) pages.gather<1, 4>(tile, pool, work);
    else request(tile, full, pages, work);
    full.arrive_after_copies();
  }

  template <class P>
  DEVICE void request(P& tile, Barrier& full, const Pages& pages, const WorkTile& work) const {
    int numbers[TILE_K / PAGE_BOX];
    UNROLL for (int row = 0; row < TILE_K; row += PAGE_BOX)
      numbers[row / PAGE_BOX] = pages.page_of(row, row);
    if (elected()) {
      full.expect(TILE_K * decltype(mapped)::ROW_BYTES);
      UNROLL for (int row = 0; row < TILE_K; row += PAGE_BOX)
        mapped.page(work, numbers[row / PAGE_BOX])
            .template load_rows<PAGE_BOX>(tile, row, full, pages.place_of(row));
    }
    __syncwarp();
  }
};
