// The formats of a KV cache, and how a 32-bit word of each becomes pairs of 16-bit values.
//
// A word holds kPairs pairs. `spread(word, j)` takes value j of each 16-bit half, which is what
// ldmatrix calls for; `in_order(word, j)` takes values 2j and 2j + 1. Both are exact, but for a
// power of two, kGain, that the caller folds into the tensor's scale.
//
// A narrow float whose bits are moved to the bottom of a wider exponent field is that float over
// a power of two, subnormals included. So one multiplication converts, on any architecture.
#pragma once

#include <type_traits>

#include "base/math.cuh"
#include "base/types.cuh"
#include "ptx/arithmetic.cuh"

namespace quire {

template <class T>
QUIRE_DEVICE uint32_t times_power_of_two(uint32_t pair, int exponent) {
  return ptx::multiply<T>(pair, uint32_t((T::kBias + exponent) << T::kMantissa) * 0x10001u);
}

// A float of 8 bits or fewer. Codes here have no sign, and no infinity or NaN.
template <int Exponent, int Mantissa, int MaxCode>
struct Minifloat {
  static constexpr int kMantissa = Mantissa, kMaxCode = MaxCode;
  static constexpr int kBias = (1 << (Exponent - 1)) - 1;
  static constexpr int kSignBit = Exponent + Mantissa;

  static QUIRE_DEVICE float decode(uint32_t code) {
    return __uint_as_float(code << kDropped) * __uint_as_float((254u - kBias) << 23);
  }

  // The nearest value that has a code, ties to even. It saturates.
  static QUIRE_DEVICE float round(float magnitude) {
    magnitude = fminf(magnitude, decode(kMaxCode));
    const float binade = __uint_as_float(__float_as_uint(magnitude) & 0x7F800000);
    // A sum with this has no room for the dropped bits.
    const float large = fmaxf(binade, decode(1 << Mantissa)) * (1 << kDropped);
    return magnitude + large - large;
  }

  static QUIRE_DEVICE uint32_t encode(float magnitude) {
    return __float_as_uint(round(magnitude) * __uint_as_float(kBias << 23)) >> kDropped;
  }

  static QUIRE_DEVICE uint32_t sign(float value) {
    return __float_as_uint(value) >> 31 << kSignBit;
  }

 private:
  static constexpr int kDropped = 23 - Mantissa;
};

// The cache has the type of the queries.
struct Native {
  static constexpr const char* kName = nullptr;
  static constexpr int kPairs = 1;
  static constexpr bool kBlockScaled = false;
  template <class T>
  static constexpr float kGain = 1;

  template <class T>
  static QUIRE_DEVICE uint32_t spread(uint32_t word, int) {
    return word;
  }
};

template <class Float>
struct Fp8 {
  using Code = Float;
  static constexpr int kPairs = 2;
  static constexpr bool kBlockScaled = false;
  template <class T>
  static constexpr float kGain = 1;

  template <class T>
  static QUIRE_DEVICE uint32_t spread(uint32_t word, int j) {
    return widen<T>(word, j, j + 2);
  }

  template <class T>
  static QUIRE_DEVICE uint32_t in_order(uint32_t word, int j) {
    if constexpr (std::is_same_v<T, Fp16> && Code::kBias == Fp16::kBias) {
      return ptx::permute(word, 0, j ? 0x3424 : 0x1404);
    } else if constexpr (std::is_same_v<T, Fp16> && ptx::kHasFp8) {
      return ptx::widen_e4m3(word >> 16 * j);
    } else {
      return widen<T>(word, 2 * j, 2 * j + 1);
    }
  }

 private:
  template <class T>
  static QUIRE_DEVICE uint32_t widen(uint32_t word, int low, int high) {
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

// E2M1 values, low nibble first. Each 16 share a scale, which is E4M3 with bit 7 ignored.
struct Nvfp4 {
  using Code = Minifloat<2, 1, 7>;
  using Scale = E4m3::Code;
  static constexpr const char* kName = "nvfp4";
  static constexpr int kPairs = 4;
  static constexpr bool kBlockScaled = true;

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
};

// Values are as NVFP4's, but their scales are E5M3: fp16's top bits, with its range.
//
// Keys are rotated, 64 channels at a time; see rotation.cuh. Each such block is a share of the
// page's anchor plus a step times 6-bit levels. Queries are rotated alike, and meet keys in fp16.
struct Anchored {
  using Code = Nvfp4::Code;
  using Scale = Minifloat<5, 3, 0xE2>;
  static constexpr const char* kName = "anchored";
  static constexpr int kPairs = 4;
  static constexpr bool kBlockScaled = true;
  template <class T>
  static constexpr float kGain = std::is_same_v<T, Bf16> ? 1 << 14 : 1;

  template <class T>
  static QUIRE_DEVICE uint32_t scales(uint32_t low, uint32_t high, int byte) {
    const uint32_t codes = ptx::permute(low, high, 0x4400 + byte * 0x1111) & 0x00FF00FF;
    const uint32_t bits = codes << (T::kMantissa - Scale::kMantissa);
    if constexpr (std::is_same_v<T, Fp16>) return bits;
    return times_power_of_two<T>(times_power_of_two<T>(bits, 112), 112);
  }

  template <class T>
  static QUIRE_DEVICE uint32_t spread(uint32_t word, int j) {
    return at_size<T>(Nvfp4::spread<T>(word, j));
  }

  template <class T>
  static QUIRE_DEVICE uint32_t in_order(uint32_t word, int j) {
    return at_size<T>(Nvfp4::in_order<T>(word, j));
  }

  static constexpr int kBlock = 64, kZero = 32;  // A level is its code less kZero.
  static constexpr float kMaxKey = 57344;

  // Four levels of a quarter of a block, as fp16, from the same word of its three chunks. Chunk i
  // has quarter i in the low six bits of its bytes, and two bits of the last quarter above them.
  static QUIRE_DEVICE uint2 levels(const uint32_t (&words)[3], int quarter) {
    const auto blend = [](uint32_t mask, uint32_t a, uint32_t b) { return b ^ (a ^ b) & mask; };
    const uint32_t bytes =
        quarter < 3
            ? words[quarter]
            : blend(0x0F0F0F0F, blend(0x03030303, words[0] >> 6, words[1] >> 4), words[2] >> 2);
    const auto pair = [&](uint32_t selector) {  // 0x6400 is 1024, whose last bit is worth 1.
      const uint32_t raised = ptx::permute(bytes & 0x3F3F3F3F, 0x64, selector);
      return ptx::multiply_add_fp16(raised, 0x3C003C00, (0xE400u + kZero) * 0x10001u);
    };
    return {pair(0x4140), pair(0x4342)};
  }

 private:
  // An fp16 scale has no room for the power of two that converts the values.
  template <class T>
  static QUIRE_DEVICE uint32_t at_size(uint32_t pair) {
    return std::is_same_v<T, Fp16> ? times_power_of_two<T>(pair, T::kBias - Code::kBias) : pair;
  }
};

template <class Format>
constexpr bool kAnchored = std::is_same_v<Format, Anchored>;

// Prefill rounds restored keys to fp16. To round rotated queries as well would show in an fp16
// model, so its keys are rotated back instead, and halved so that the largest stay finite.
template <class T, class Format>
constexpr bool kUnrotates = kAnchored<Format> && std::is_same_v<T, Fp16>;
constexpr float kUnrotatedGain = 2;

// The type in which keys meet queries of type T, and the factor that their product then lacks.
template <class T, class Format>
using KeyType = std::conditional_t<kAnchored<Format>, Fp16, T>;
template <class T, class Format, Phase kPhase>
constexpr float kScoreGain = !kAnchored<Format> ? Format::template kGain<T>
                             : kPhase == kPrefill && kUnrotates<T, Format> ? kUnrotatedGain
                                                                           : Anchored::kBlock;

template <class Format>
constexpr bool kQuantised = !std::is_same_v<Format, Native>;

template <class Format>
QUIRE_ANYWHERE constexpr int stored_bytes(int values) {
  return values * 2 / Format::kPairs;
}

}  // namespace quire
