// What flash3_fp8.cuh and transpose_v.cu share when Q, K, V and P are all 8 bits wide (e4m3).
//
// An 8-bit operand wants four neighbouring columns in each lane, but a Fragment has two and two:
// 2t, 2t + 1, 2t + 8 and 2t + 9. P is used as it lies, and V's keys are put in the same order.
#pragma once
#include "fragment.cuh"

// The key that stands at `position` in a row of the transposed V.
DEVICE int key_at(int position) {
  const int t = position % 16 / 4, i = position % 4;
  return position / 16 * 16 + 2 * t + i % 2 + i / 2 * 8;
}

// fp16's least number. Rounding a small multiple of it to fp16 leaves that multiple as the bits.
constexpr float ONE_BIT = 0x1p-24f;

// Four whole numbers, given in units of ONE_BIT. A negative one gives 0, and NaN gives e4m3's NaN.
DEVICE u32 pack_bytes(float a, float b, float c, float d) {
  u32 low, high;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(low) : "f"(b), "f"(a));
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(high) : "f"(d), "f"(c));
  return __byte_perm(low, high, 0x6420);
}

// As round_to_operand in fragment.cuh, into half as many registers.
template <int COLUMNS>
DEVICE void round_to_bytes(Operand<COLUMNS / 2>& out, const Fragment<COLUMNS>& in) {
  UNROLL for (int j = 0; j < COLUMNS / 8; j += 2)
    UNROLL for (int half = 0; half < 2; half++)
      out.x[j / 4][j % 4 + half] = pack_bytes(in.x[j][2 * half], in.x[j][2 * half + 1],
                                              in.x[j + 1][2 * half], in.x[j + 1][2 * half + 1]);
}
