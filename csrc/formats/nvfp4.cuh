// NVFP4: E2M1 values, low nibble first. Each 16 share a scale byte.
#pragma once

#include "cache/format.cuh"

namespace quire {

template <class Scale>
struct BlockScale {
  float value, inverse;

  explicit QUIRE_DEVICE BlockScale(int code)
      : value(Scale::decode(code)), inverse(code ? ptx::reciprocal(value) : 0) {}

  // One correction puts the product on the same side of every E2M1 tie as the true quotient.
  QUIRE_DEVICE float divide(float magnitude) const {
    const float estimate = magnitude * inverse;
    return fmaf(fmaf(-estimate, value, magnitude), inverse, estimate);
  }
};

template <class Scale_>
struct Fp4 : PlainFormat {
  using Code = Minifloat<2, 1, 7>;
  using Scale = Scale_;
  static constexpr int kPairs = 4;
  static constexpr bool kBlockScaled = true;

  template <class T>
  static QUIRE_DEVICE uint32_t spread(uint32_t word, int j) {
    constexpr int kShift = T::kMantissa - Code::kMantissa;
    const int at = j % 2 * 4;
    const uint32_t nibbles = word >> (j / 2 * 8) & 0x000F000Fu << at;
    const uint32_t magnitudes = nibbles << (kShift - at), signs = nibbles << (12 - at);
    // Where the two copies cannot overlap, their sum is a single multiplication.
    const uint32_t both = kShift <= 8 ? magnitudes + signs : magnitudes | signs;
    return both & (0x8000u | 7 << kShift) * 0x10001u;
  }

  template <class T>
  static QUIRE_DEVICE uint32_t in_order(uint32_t word, int j) {
    return ptx::permute(spread<T>(word, j % 2 * 2), spread<T>(word, j % 2 * 2 + 1),
                        j < 2 ? 0x5410 : 0x7632);
  }

  static QUIRE_DEVICE float largest() {
    return Code::decode(Code::kMaxCode) * Scale::decode(Scale::kMaxCode);
  }

  // The scale that puts the largest value at 6 is often not the best, since E2M1 has nothing
  // between 4 and 6. This tries its neighbours too, and keeps the least squared error.
  static QUIRE_DEVICE void store(const float (&values)[16], char* row, char* scales, int group) {
    float magnitudes[16], top = 0;
    QUIRE_UNROLL
    for (int i = 0; i < 16; ++i) {
      magnitudes[i] = fminf(fabsf(values[i]), largest());
      top = fmaxf(top, magnitudes[i]);
    }

    const int nearest = Scale::encode(top / Code::decode(Code::kMaxCode));
    int best = 0;
    float least_error = INFINITY;
    for (int attempt = 0; attempt < 7; ++attempt) {
      const int step = attempt < 2 ? -attempt : attempt - 1;  // 0, -1, 1, 2, ...
      const int candidate = least(most(nearest + step, 0), int(Scale::kMaxCode));
      const BlockScale<Scale> scale(candidate);
      float error = 0;
      QUIRE_UNROLL
      for (const float magnitude : magnitudes) {
        const float stored = Code::round(scale.divide(magnitude)) * scale.value;  // Exact.
        error += __fmul_rn(stored - magnitude, stored - magnitude);
      }
      if (error < least_error) best = candidate, least_error = error;
    }

    const BlockScale<Scale> scale(best);
    uint64_t codes = 0;
    QUIRE_UNROLL
    for (int i = 0; i < 16; ++i) {
      codes |= uint64_t(Code::sign(values[i]) | Code::encode(scale.divide(magnitudes[i]))) << 4 * i;
    }
    reinterpret_cast<uint64_t*>(row)[group] = codes;
    scales[group] = best;
  }
};

// A scale is E4M3, with bit 7 ignored.
struct Nvfp4 : Fp4<Minifloat<4, 3, 0x7E>> {
  static constexpr const char* kName = "nvfp4";

  // Scales carry the power of two that converts the values, or as much of it as T has room for.
  template <class T>
  static constexpr int kScaleExponent = std::is_same_v<T, Bf16> ? 118 : 7;
  template <class T>
  static constexpr float kGain = 1 << (T::kBias - Code::kBias - kScaleExponent<T>);

  // Byte `byte` of each of two words of scales, as the pair to multiply values by.
  template <class T>
  static QUIRE_DEVICE uint32_t scales(uint32_t low, uint32_t high, int byte) {
    const uint32_t codes = ptx::permute(low, high, 0x4400 + byte * 0x1111) & 0x007F007F;
    const uint32_t bits = codes << (T::kMantissa - Scale::kMantissa);
    return times_power_of_two<T>(times_power_of_two<T>(bits, T::kBias - Scale::kBias),
                                 kScaleExponent<T>);
  }
};

}  // namespace quire
