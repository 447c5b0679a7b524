// A warp's tensor-core instructions, sm_80 and newer. In an 8x8 matrix of 16-bit values, lane l
// holds row l / 4, columns 2 * (l % 4) and the next.
#pragma once

#include <type_traits>

#include "base/types.cuh"
#include "ptx/block.cuh"

namespace quire::ptx {

// Loads four matrices. Lane l names row l % 8 of matrix l / 8.
template <bool kTranspose>
QUIRE_DEVICE void load_matrices(uint32_t (&m)[4], const uint4* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

QUIRE_DEVICE uint32_t transpose(uint32_t m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

// d[0..3] += a (16x16) times b (16x8). The matrices of `a` go down, then across.
template <class T>
QUIRE_DEVICE void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define QUIRE_MMA(TYPE)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Bf16>) {
    QUIRE_MMA("bf16");
  } else {
    QUIRE_MMA("f16");
  }
#undef QUIRE_MMA
}

// d += a (16x32 unsigned bytes) times b (32x8 signed ones), laid out as above with bytes in fours.
QUIRE_DEVICE void mma_bytes(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
      "%9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace quire::ptx
