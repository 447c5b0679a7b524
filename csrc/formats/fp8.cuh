// FP8: a byte for each value.
#pragma once

#include "cache/format.cuh"

namespace quire {

template <class Float>
struct Fp8 : PlainFormat {
  using Code = Float;
  static constexpr int kPairs = 2;

  template <class T>
  static QUIRE_DEVICE uint32_t spread(uint32_t word, int j) {
    if constexpr (std::is_same_v<T, Fp16> && Code::kBias != Fp16::kBias && ptx::kHasFp8)
      return in_order<T>(ptx::permute(word, 0, 0x3120), j);
    return dequantise<T>(word, j, j + 2);
  }

  template <class T>
  static QUIRE_DEVICE uint32_t in_order(uint32_t word, int j) {
    if constexpr (std::is_same_v<T, Fp16> && Code::kBias == Fp16::kBias) {
      return ptx::permute(word, 0, j ? 0x3424 : 0x1404);
    } else if constexpr (std::is_same_v<T, Fp16> && ptx::kHasFp8) {
      return ptx::e4m3_to_fp16(word, j);
    } else {
      return dequantise<T>(word, 2 * j, 2 * j + 1);
    }
  }

  static QUIRE_DEVICE float largest() { return Code::decode(Code::kMaxCode); }

  static QUIRE_DEVICE void store(const float (&values)[8], char* row, char*, int group) {
    uint64_t codes = 0;
    QUIRE_UNROLL
    for (int i = 0; i < 8; ++i) {
      codes |= uint64_t(Code::sign(values[i]) | Code::encode(fabsf(values[i]))) << 8 * i;
    }
    reinterpret_cast<uint64_t*>(row)[group] = codes;
  }

 private:
  template <class T>
  static QUIRE_DEVICE uint32_t dequantise(uint32_t word, int low, int high) {
    constexpr int kShift = T::kMantissa - Code::kMantissa;
    // Bit 3 of a selector fills a byte with a sign, which the shift then leaves in bit 15.
    const uint32_t extended = ptx::permute(word, 0, 0x8080 + low * 0x11 + high * 0x1100);
    const uint32_t bits = extended << kShift & (0x8000u | 0x7F << kShift) * 0x10001u;
    return times_power_of_two<T>(bits, T::kBias - Code::kBias);
  }
};

struct E4m3 : Fp8<Minifloat<4, 3, 0x7E>> {
  static constexpr const char* kName = "fp8_e4m3";

  // Saturates, and keeps NaN.
  static QUIRE_DEVICE uint32_t encode_pair(float low, float high) {
    if constexpr (ptx::kHasFp8) return ptx::narrow_e4m3(low, high);
    const auto encode = [](float x) {
      return x == x ? Code::sign(x) | Code::encode(fabsf(x)) : 0x7F;
    };
    return encode(low) | encode(high) << 8;
  }
};

struct E5m2 : Fp8<Minifloat<5, 2, 0x7B>> {
  static constexpr const char* kName = "fp8_e5m2";
};

// DeepSeek's latent rows. Each 128 values have a float32 scale, after all values; keys are bf16.
struct DsMla : E4m3 {
  static constexpr const char* kName = "fp8_ds_mla";
};

}  // namespace quire
