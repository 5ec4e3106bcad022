// Transposes an 8-bit V, since the tensor cores cannot read it down its columns. Each row of the
// result is padded with zeros to a multiple of 16 keys, and ordered as fp8.cuh says.
#include "fp8.cuh"
#include "tile.cuh"

KERNEL transpose_v(const Shape shape, const Tensor<1> v, const Tensor<1> transposed) {
  const WorkTile work = begin_work(shape);
  const Tile<TILE_K, D, 1> tile{shared_address(shared_memory)};
  const Matrix<1> out = transposed.matrix(work, work.kv_head, 0, HEAD_DIM, work.n_kv);
  tile.load_async(v.keys(work), work.tile * TILE_K);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();

  // A thread turns 16 keys by 4 columns into 4 rows of 16 bytes.
  for (int piece = threadIdx.x; piece < TILE_K / 16 * D / 4; piece += THREADS) {
    const int first_key = piece / 4 % (TILE_K / 16) * 16;
    const int chunk = piece / 4 / (TILE_K / 16), word = piece % 4;
    u32 keys[16];
    UNROLL for (int i = 0; i < 16; i++) {
      const u32 offset = tile.at(first_key, 0, key_at(i), chunk) - tile.base + 4 * word;
      keys[i] = *reinterpret_cast<const u32*>(shared_memory + offset);
    }
    UNROLL for (int byte = 0; byte < 4; byte++) {
      auto gather = [&](int i) {
        const u32 pick = (byte + 4) << 4 | byte;
        return __byte_perm(__byte_perm(keys[i], keys[i + 1], pick),
                           __byte_perm(keys[i + 2], keys[i + 3], pick), 0x5410);
      };
      out.store(16 * chunk + 4 * word + byte, work.tile * TILE_K + first_key,
                uint4{gather(0), gather(4), gather(8), gather(12)});
    }
  }
}
