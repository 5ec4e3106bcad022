// Arrays in global memory. Every load and store of a tensor goes through a Matrix, so that a
// build with TALLY set can count them.
#pragma once
#include "work.cuh"

enum Direction { LOADED, STORED };

DEVICE void count(u64* tally, Direction direction, int elements) {
#if TALLY
  if (elements > 0) atomicAdd(tally + direction, u64(elements));
#endif
}

// One head of one sequence: rows of BYTES-wide elements. Accesses past its edges move nothing.
template <int BYTES>
struct Matrix {
  char* data;
  i64 row_bytes;
  int rows, columns;
  u64* tally;

  DEVICE char* at(int row, int column) const {
    return data + row * row_bytes + i64(column) * BYTES;
  }

  // The part of it whose corner is (row, column).
  DEVICE Matrix from(int row, int column) const {
    return {at(row, column), row_bytes, rows - row, columns - column, tally};
  }

  // How many of `wanted` elements from (row, column) on exist. They are counted as moved.
  DEVICE int clip(int row, int column, int wanted, Direction direction) const {
    const int elements = row < rows ? max(0, min(wanted, columns - column)) : 0;
    count(tally, direction, elements);
    return elements;
  }

  // Moves a whole vector if its first element exists: rows are padded to 16 bytes.
  template <class Vector>
  DEVICE Vector load(int row, int column, Vector otherwise = {}) const {
    if (!clip(row, column, sizeof(Vector) / BYTES, LOADED)) return otherwise;
    return *reinterpret_cast<const Vector*>(at(row, column));
  }

  template <class Vector>
  DEVICE void store(int row, int column, Vector value) const {
    if (clip(row, column, sizeof(Vector) / BYTES, STORED))
      *reinterpret_cast<Vector*>(at(row, column)) = value;
  }

  // A row's one statistic, for all the lanes that work on the row. The hardware serves them with
  // one read, so only the `counted` lane counts it.
  DEVICE float broadcast(int row, bool counted, float otherwise) const {
    if (row >= rows) return otherwise;
    count(tally, LOADED, counted);
    return *reinterpret_cast<const float*>(at(row, 0));
  }
};

// A kernel's tensor argument, with strides in bytes. Sequences of unequal lengths are packed
// along the rows, and have a batch stride of 0. In a paged cache, that stride is a page's.
template <int BYTES = 2, int COLUMNS = HEAD_DIM>
struct Tensor {
  char* data;
  i64 part_bytes, batch_bytes, head_bytes, row_bytes;
  u64* tally;

  DEVICE Matrix<BYTES> matrix(const WorkTile& work, int head, int first_row, int rows, int columns,
                              int part = 0) const {
    const i64 offset = part * part_bytes + work.sequence * batch_bytes + head * head_bytes;
    return {data + offset + first_row * row_bytes, row_bytes, rows, columns, tally};
  }

  // `head` counts from the work tile's first.
  DEVICE Matrix<BYTES> queries(const WorkTile& work, int head = 0) const {
    return matrix(work, work.head + head, work.first_query, work.n, COLUMNS);
  }
  DEVICE Matrix<BYTES> statistics(const WorkTile& work, int head = 0) const {
    return matrix(work, work.head + head, work.first_query, work.n, 1);
  }
  // The rows of O or of the log-sum-exp. PARTIAL ones are those of split number `part`.
  template <bool PARTIAL = SPLIT>
  DEVICE Matrix<BYTES> results(const WorkTile& work, int head, int part) const {
    const int first_row = PARTIAL ? work.first_partial : work.first_query;
    return matrix(work, work.head + head, first_row, work.n, COLUMNS, part);
  }
  DEVICE Matrix<BYTES> scores(const WorkTile& work, int head = 0) const {
    return matrix(work, work.head + head, work.first_query, work.n, work.n_kv);
  }
  DEVICE Matrix<BYTES> keys(const WorkTile& work, int part = 0) const {
    return matrix(work, work.kv_head, work.first_key, work.n_kv, COLUMNS, part);
  }
};

// Where a tiled forward pass leaves its result: O, or with SPLIT keys a part of it. The
// log-sum-exp is stored if STORES_LSE is set.
using Output = Tensor<2, VALUE_DIM>;
using LogSums = Tensor<4, 1>;
