// Scalar and paired 16-bit arithmetic.
#pragma once

#include <type_traits>

#include "base/params.h"
#include "base/types.cuh"

namespace quire::ptx {

QUIRE_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

QUIRE_DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

QUIRE_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

QUIRE_DEVICE float square_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each nibble of `selector` picks one of the eight bytes; with bit 3 set, that byte's sign.
QUIRE_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// The bits of `a` under the mask, and of `b` elsewhere. Written in C++, this and the next would be
// taken apart by the compiler, into twice the instructions.
QUIRE_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t word;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(word) : "r"(mask), "r"(a), "r"(b));
  return word;
}

QUIRE_DEVICE uint32_t rotate_left(uint32_t word, int bits) {
  if (bits % 32) asm("shf.l.wrap.b32 %0, %0, %0, %1;" : "+r"(word) : "r"(bits));
  return word;
}

template <class T>
QUIRE_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <class T>
QUIRE_DEVICE float to_float(uint16_t bits) {
  float value = __uint_as_float(uint32_t(bits) << 16);
  if constexpr (std::is_same_v<T, Fp16>) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if __CUDA_ARCH__ >= 890
constexpr bool kHasFp8 = true;
#else
constexpr bool kHasFp8 = false;
#endif

// The two E4M3 values in one half of a word, as fp16. Taken apart like this, it needs no shift.
QUIRE_DEVICE uint32_t e4m3_to_fp16(uint32_t word, int half) {
  uint16_t low, high;
  uint32_t pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

// The nearest E4M3 values, ties to even. It saturates, and keeps NaN.
QUIRE_DEVICE uint16_t narrow_e4m3(float low, float high) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(low), "f"(high));
  return codes;
}

// Keeps subnormals. sm_80 has no bf16 multiply, so this adds negative zero.
template <class T>
QUIRE_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
  } else {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

// In each half, the larger of a magnitude and another's. NaN is passed over.
template <class T>
QUIRE_DEVICE uint32_t larger_magnitude(uint32_t magnitudes, uint32_t pair) {
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("{\n.reg .b32 m;\nabs.bf16x2 m, %1;\nmax.bf16x2 %0, %0, m;\n}"
        : "+r"(magnitudes)
        : "r"(pair));
  } else {
    asm("{\n.reg .b32 m;\nabs.f16x2 m, %1;\nmax.f16x2 %0, %0, m;\n}"
        : "+r"(magnitudes)
        : "r"(pair));
  }
  return magnitudes;
}

QUIRE_DEVICE uint32_t multiply_add_fp16(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

}  // namespace quire::ptx
