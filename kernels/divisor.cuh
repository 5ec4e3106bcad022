// Division by a number that the host knows. The GPU has no instruction for it, and a block cannot
// start to load before it has divided several times to find its place. A product is five times as
// quick.
#pragma once
#include "ptx.cuh"

struct Divisor {
  u32 value, inverse, shift;  // the inverse is 2^shift / value, rounded up, and fills its 32 bits

  // Of a number below 2^31.
  DEVICE u32 quotient(u32 x) const { return u64(x) * inverse >> shift; }

  // Leaves the quotient, and gives the remainder.
  DEVICE int take(u32& x) const {
    const u32 whole = x;
    x = quotient(whole);
    return whole - x * value;
  }
};
