// Hopper's asynchronous plumbing (sm_90a): barriers in shared memory, and TMA.
#pragma once
#include "global.cuh"

constexpr int WARPGROUP = 128;  // threads

DEVICE int warpgroup() { return uniform(threadIdx.x / WARPGROUP); }
DEVICE int warp_in_group() { return warp() % 4; }

// True in one lane of the warp, always the same. The compiler then knows that it is alone.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// A warpgroup that only starts copies hands its registers to those that multiply.
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A numbered barrier for `threads` threads, some of which may arrive without waiting.
DEVICE void wait_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and the tensor cores.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Views the block's shared memory as one struct, aligned as the swizzle needs.
template <class Storage>
DEVICE Storage& shared_as() {
  static_assert(sizeof(Storage) <= SHARED_BYTES, "the schedule allows too little");
  extern __shared__ __align__(1024) char storage[];
  return *reinterpret_cast<Storage*>(storage);
}

// A barrier that completes a phase when enough threads, and all the bytes it expects, have come.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_as_warp() {
    __syncwarp();
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff;"
                 "@one mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 ::"r"(shared_address(this)) : "memory");
  }
  // Arrives once this thread's copy_async calls so far have ended.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Waits for the end of phase number `phase`. Phase -1 has always ended.
  DEVICE void wait(int phase) {
    asm volatile("{ .reg .pred done; again:"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
  }
};

// Hands SLOTS buffers back and forth between producer threads and consumer warps. Both sides count
// the items that pass, and item i uses slot i % SLOTS. One lane can answer for its warp's GEMMs,
// but if threads read a slot themselves, EVERY_LANE releases it.
constexpr bool EVERY_LANE = true;

template <int SLOTS, bool BY_LANE = false>
struct Ring {
  Barrier full[SLOTS], empty[SLOTS];

  DEVICE void init(int producers, int warps) {
    for (int i = 0; i < SLOTS; i++)
      full[i].init(producers), empty[i].init(BY_LANE ? 32 * warps : warps);
  }
  // The producer waits for a free slot, and gets the barrier to signal when it is full.
  DEVICE Barrier& claim(u32 item) {
    empty[item % SLOTS].wait(item / SLOTS - 1);
    return full[item % SLOTS];
  }
  DEVICE void wait(u32 item) { full[item % SLOTS].wait(item / SLOTS); }
  DEVICE void release(u32 item) {
    if (BY_LANE) __syncwarp(), empty[item % SLOTS].arrive();
    else empty[item % SLOTS].arrive_as_warp();
  }
};

// A tile as TMA lays it out: panels 128 bytes wide, one after another, each with its
// 16-byte chunks swizzled as in tile.cuh. The tensor cores read the same layout.
template <int ROWS, int ROW_BYTES>
struct alignas(1024) Panels {
  static constexpr int COUNT = (ROW_BYTES + 127) / 128, PANEL_BYTES = ROWS * 128;
  static constexpr int CHUNKS = 8 * COUNT;
  char bytes[COUNT * PANEL_BYTES];

  DEVICE u32 at(int row, int byte) const {
    const int chunk = byte % 128 / 16 ^ row % 8;
    return shared_address(bytes) + byte / 128 * PANEL_BYTES + row * 128 + chunk * 16 + byte % 16;
  }
  // As a Tile's, for a `chunk` that starts a panel.
  DEVICE u32 at(int row, int chunk, u32 lane_row, u32 lane_chunk) const {
    return at(row, 16 * chunk) + lane_row * 128 + (lane_chunk ^ lane_row % 8) * 16;
  }

  // TMA writes only the chunks that the tensor has, and a GEMM over d may sum a few more. The whole
  // block calls this once, before the first load.
  DEVICE void clear_padding() {
    static_assert(ROWS <= THREADS, "a thread has one row");
    const int row = THREADS - 1 - threadIdx.x;  // the first warps have other things to set up
    UNROLL for (int chunk = (HEAD_DIM * (FP8 ? 1 : 2) + 15) / 16; chunk < ROW_BYTES / 16; chunk++)
      if (row < ROWS) *reinterpret_cast<uint4*>(bytes + (at(row, 16 * chunk) - at(0, 0))) = {};
  }
};

// The driver's description of a tensor for TMA: its address, extents and strides
// (column, row, head, sequence), and the size of one panel. TMA clips to the extents.
struct alignas(64) TensorMap { u64 opaque[16]; };

template <int BYTES, int COLUMNS = HEAD_DIM>
struct MappedTensor {
  // TMA takes as long over columns that do not exist as over those that do. So a last panel that is
  // narrower than the others has a map of its own.
  static constexpr int ROW_BYTES = (COLUMNS * BYTES + 15) / 16 * 16, PANEL = 128 / BYTES;
  static constexpr int MAPS = ROW_BYTES > 128 && ROW_BYTES % 128 ? 2 : 1;
  TensorMap maps[MAPS];
  const TensorMap* per_sequence;  // in their place, if the sequences' lengths differ
  u64* tally;

  // One head of one sequence, which has this many rows.
  struct View {
    const TensorMap* maps;
    int head, sequence, rows;
    u64* tally;
    int first_column = 0, columns = COLUMNS;

    DEVICE const TensorMap* map(int column) const {
      return maps + (MAPS > 1 && column + PANEL >= COLUMNS);
    }
    DEVICE void count_box(Direction direction, int row, int column, int box_rows) const {
      count(tally, direction, max(0, min(box_rows, rows - row)) * min(PANEL, columns - column));
    }

    // Starts to copy BOX rows of each of HEADS heads, which then follow one another from the tile's
    // row `first` on. The caller tells `full` what to expect.
    template <int BOX, int HEADS = 1, class P>
    DEVICE void load_rows(P& to, int first, Barrier& full, int row) const {
      UNROLL for (int column = 0; column < COLUMNS; column += PANEL) {
        for (int i = 0; i < HEADS; i++) count_box(LOADED, row, column, BOX);
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3, %4, %5}], [%6];"
                     ::"r"(to.at(0, column * BYTES) + first * 128), "l"(map(column)),
                       "r"(first_column + column), "r"(row), "r"(head), "r"(sequence),
                       "r"(shared_address(&full)) : "memory");
      }
    }

    // One thread starts the copy of a whole tile, and arrives at `full`, which also waits for the
    // bytes.
    template <int HEADS = 1, int ROWS, int WIDTH>
    DEVICE void load(Panels<ROWS, WIDTH>& to, Barrier& full, int row) const {
      full.arrive_expecting(ROWS / HEADS * HEADS * ROW_BYTES);
      load_rows<ROWS / HEADS, HEADS>(to, 0, full, row);
    }

    // The reverse.
    template <int HEADS, int ROWS, int WIDTH>
    DEVICE void store(const Panels<ROWS, WIDTH>& from, int row) const {
      UNROLL for (int column = 0; column < COLUMNS; column += PANEL) {
        for (int i = 0; i < HEADS; i++) count_box(STORED, row, column, ROWS / HEADS);
        asm volatile(
            "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
            ::"l"(map(column)), "r"(column), "r"(row), "r"(head), "r"(sequence),
              "r"(from.at(0, column * BYTES)) : "memory");
      }
    }

    // Starts to add a tile into the tensor, from `column` on. The sums are made in L2.
    template <int ROWS, int WIDTH>
    DEVICE void add(const Panels<ROWS, WIDTH>& from, int row, int column) const {
      UNROLL for (int byte = 0; byte < WIDTH; byte += 128, column += PANEL) {
        if (ROW_BYTES % WIDTH && column >= COLUMNS) break;
        count_box(STORED, row, column, ROWS);
        asm volatile(
            "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group "
            "[%0, {%1, %2, %3, %4}], [%5];"
            ::"l"(map(column)), "r"(column), "r"(row), "r"(head), "r"(sequence),
              "r"(from.at(0, byte)) : "memory");
      }
    }
  };

  // A thread calls this before it uses a sequence's maps, which may be new to TMA's cache.
  DEVICE void acquire(const WorkTile& work) const {
    UNROLL for (int i = 0; i < MAPS * LISTED; i++)
      asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
                   ::"l"(per_sequence + work.sequence * MAPS + i) : "memory");
  }
  DEVICE View view(const WorkTile& work, int head, int rows) const {
    if (LISTED) return {per_sequence + work.sequence * MAPS, head, 0, rows, tally};
    return {maps, head, work.sequence, rows, tally};
  }
  DEVICE View queries(const WorkTile& work, int head = 0) const {
    return view(work, work.head + head, work.n);
  }
  DEVICE View keys(const WorkTile& work) const { return view(work, work.kv_head, work.n_kv); }
  // Where the keys are columns: those from `first` on.
  DEVICE View transposed_keys(const WorkTile& work, int first) const {
    View keys = view(work, work.kv_head, VALUE_DIM);
    keys.first_column = first, keys.columns = work.n_kv - first;
    return keys;
  }
  DEVICE View page(const WorkTile& work, int number) const {
    return {maps, work.kv_head, number, PAGE_SIZE, tally};
  }
};

// Waits until this thread's stores and additions have been read out of shared memory.
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
