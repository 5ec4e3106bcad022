// Split-KV without a second launch. If they are JOINED, the splits of a tile run as one cluster of
// blocks, which can write into each other's shared memory (from Hopper on).
//
// The blocks own the tile's rows in turn. Each sends its part of a row to that row's owner, which
// merges the parts and stores the result. So no partial result reaches global memory.
#pragma once
#include "hopper.cuh"
#include "parts.cuh"
#include "softmax.cuh"

constexpr int MOST_BLOCKS = 8;  // in a cluster

// The same place in the shared memory of another block.
DEVICE u32 in_block(const void* own, int block) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

// One block's part of a row of O.
struct alignas(16) Part { u32 pairs[D_V / 2]; float log_sum; };

// A Part in its owner's memory, which can be stored to as a Matrix can. The owner's barrier counts
// the bytes as they land.
struct RemotePart {
  u32 address, barrier;
  bool exists;
  u64* tally;
  bool counted;  // it is a query's, and leaves this block

  DEVICE void send(int byte, u32 x) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(address + byte), "r"(x), "r"(barrier) : "memory");
  }
  DEVICE void send(int byte, Rounded<2> x) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
        ::"r"(address + byte), "r"(x.pairs[0]), "r"(x.pairs[1]), "r"(barrier) : "memory");
  }
  DEVICE void send(int byte, uint4 x) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
        ::"r"(address + byte), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(barrier) : "memory");
  }
  template <class Vector>
  DEVICE void store(int, int column, Vector x) const {
    if (!exists || column >= D_V) return;
    count(tally, STORED, counted * min(int(sizeof x) / 2, VALUE_DIM - column));
    send(2 * column, x);
  }
  DEVICE void store_log_sum(float x) const {
    if (!exists) return;
    count(tally, STORED, counted);
    send(2 * D_V, __float_as_uint(x));
  }
};

struct RowOfO { int head, query; };

// It takes the room of tiles that are done with. All the threads that are left call `open`, then
// `wait_for_cluster`, and after they have sent their parts, `merge`.
template <int ROWS>
struct Inbox {
  Part parts[ROWS + MOST_BLOCKS - 1];  // of each row that this block owns, one from every block
  Barrier full;

  DEVICE static u32 own_rows(const Shape& shape, const WorkTile& work) {
    return shape.splits.quotient(ROWS - 1 - work.split + work.splits);
  }

  DEVICE void open(const Shape& shape, const WorkTile& work, int thread) {
    if (thread == 0) {
      full.init(1);
      full.arrive_expecting(own_rows(shape, work) * work.splits * (2 * D_V + 4));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  DEVICE static void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  DEVICE RemotePart part(const Shape& shape, const WorkTile& work, int row, int query) const {
    const int owner = row - shape.splits.quotient(row) * work.splits;
    return {in_block(parts + row - owner + work.split, owner), in_block(&full, owner), row < ROWS,
            shape.cluster_tally, query < work.n && owner != work.split};
  }

  // Sends a warp's 16 rows, of which this lane has `row` and the eighth after it.
  template <int COLUMNS>
  DEVICE void send(const Shape& shape, const WorkTile& work, int row, Rows rows, int column,
                   const Fragment<COLUMNS>& o, const OnlineSoftmax& finished) const {
    UNROLL for (int half = 0; half < 2; half++) {
      const RemotePart to = part(shape, work, row + 8 * half, rows.query[half]);
      store_row(to, 0, column, o, half);
      if (lane_in_quad() == 0 && column == 0) to.store_log_sum(finished.largest[half]);
    }
  }

  // `find(row)` gives a RowOfO.
  template <int MERGERS, class F>
  DEVICE void merge(const Shape& shape, const WorkTile work, const Tensor<2, VALUE_DIM>& out,
                    const LogSums& lse, int thread, F find) {
    // Few rows go to many threads, since the time is that of one thread's instructions.
    constexpr u32 PAIRS = ROWS <= 8 ? 1 : ROWS <= 16 ? 2 : 4, PIECES = D_V / 2 / PAIRS;
    constexpr int AT_ONCE = PAIRS == 1 ? MOST_BLOCKS : 4;
    __builtin_assume(work.splits > 1);
    full.wait(0);
    for (u32 i = thread; i < own_rows(shape, work) * PIECES; i += MERGERS) {
      const u32 first = i / PIECES * work.splits, piece = i % PIECES;
      Total<PAIRS> total = {MINUS_INFINITY};
      NO_UNROLL for (int block = 0; block < work.splits; block += AT_ONCE) {
        float log_sums[AT_ONCE];
        Rounded<PAIRS> pieces[AT_ONCE];
        UNROLL for (int j = 0; j < AT_ONCE; j++) {
          const bool exists = block + j < work.splits;
          const Part& part = (parts + first + block)[j];
          log_sums[j] = exists ? part.log_sum : MINUS_INFINITY, pieces[j] = {};
          if (exists) pieces[j] = reinterpret_cast<const Rounded<PAIRS>*>(part.pairs)[piece];
        }
        total.raise(total.largest_with(log_sums));
        UNROLL for (int j = 0; j < AT_ONCE; j++)
          total.add(log_sums[j], 1.f, [&](int pair) { return unpack(pieces[j].pairs[pair]); });
        if (AT_ONCE == MOST_BLOCKS) break;
      }
      const auto [head, query] = find(first + work.split);
      total.store(shape.value_scale, out.queries(work, head), lse.statistics(work, head), query,
                  2 * PAIRS * piece);
    }
  }
};
