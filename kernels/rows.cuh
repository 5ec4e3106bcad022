// For kernels that make one pass over arrays shaped like O, a few columns to a thread.
#pragma once
#include "fragment.cuh"

struct Position { int row, column; };

template <int WIDTH>
DEVICE Position own_columns(const WorkTile& work, u32 thread = threadIdx.x) {
  constexpr int THREADS_PER_ROW = D_V / WIDTH;
  return {int(work.tile * OUTER_TILE + thread / THREADS_PER_ROW),
          int(thread % THREADS_PER_ROW * WIDTH)};
}

// Clears eight floats for a thread whose position is (row, column). They are two runs of four,
// half a row apart, so that each store of a warp fills whole sectors.
DEVICE void store_zeros(const Matrix<4>& to, int row, int column) {
  to.store(row, column / 2, float4{});
  to.store(row, column / 2 + D / 2, float4{});
}
