// What the kernels ask of a cache format. Each has a header in formats/.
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
#include "base/tensors.h"
#include "base/types.cuh"
#include "ptx/arithmetic.cuh"

namespace quire {

template <class T>
QUIRE_DEVICE uint32_t times_power_of_two(uint32_t pair, int exponent) {
  return ptx::multiply<T>(pair, uint32_t((T::kBias + exponent) << T::kMantissa) * 0x10001u);
}

constexpr uint32_t kFp16Ones = 0x3C003C00;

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

// What a format is unless it says otherwise. A quantised one also has `largest()`, and
// `store(values, row, scales, group)` to encode one thread's values.
struct PlainFormat {
  static constexpr bool kBlockScaled = false;  // Whether each 16 values share a scale byte.
  static constexpr bool kAnchored = false;     // See anchored_strip.cuh.
  static constexpr bool kSkims = false;        // Whether its keys' high bits can be read alone.
  template <class T>
  static constexpr float kGain = 1;

  // What is read of a key besides its row of `k`.
  static QUIRE_DEVICE const View& key_extras(const Cache& cache) { return cache.k_scales; }
};

// The cache has the type of the queries.
struct Native : PlainFormat {
  static constexpr const char* kName = nullptr;
  static constexpr int kPairs = 1;

  template <class T>
  static QUIRE_DEVICE uint32_t spread(uint32_t word, int) {
    return word;
  }
};

template <class Format>
constexpr bool kAnchored = Format::kAnchored;

// Anchored keys are rotated and encoded in blocks of so many channels. A level is its code less
// kZeroCode.
constexpr int kKeyBlock = 64, kZeroCode = 32;

// Prefill rounds restored keys to fp16. To round rotated queries as well would show in an fp16
// model, so its keys are rotated back instead, and halved so that the largest stay finite.
template <class T, class Format>
constexpr bool kUnrotates = kAnchored<Format> && std::is_same_v<T, Fp16>;
template <class T, class Format>
constexpr bool kRotatesQueries = kAnchored<Format> && !kUnrotates<T, Format>;
constexpr float kUnrotatedGain = 2;

// Decode multiplies a key's codes as they are. In fp16, such an integer is that many times this.
constexpr float kCodeUnit = 0x1p-24f;

// The type in which keys meet queries of type T, and the factor that their product then lacks.
template <class T, class Format>
using KeyType = std::conditional_t<kAnchored<Format>, Fp16, T>;
template <class T, class Format, Phase kPhase>
constexpr float kScoreGain = !kAnchored<Format>      ? Format::template kGain<T>
                             : kPhase == kDecode     ? kKeyBlock / kCodeUnit
                             : kUnrotates<T, Format> ? kUnrotatedGain
                                                     : kKeyBlock;

// The keys in a strip that a kernel may find chosen for it, or 0 if it reads only spans of keys.
template <class Variant, class Format>
constexpr int kChosenKeys = 0;
template <class Variant, class Format>
  requires(Format::kSkims && Variant::kCausal && Variant::kHeadSize <= 256)
constexpr int kChosenKeys<Variant, Format> = skimmed_strip_keys(Variant::kPhase);

template <class Format>
constexpr bool kQuantised = !std::is_same_v<Format, Native>;

template <class Format>
QUIRE_ANYWHERE constexpr int stored_bytes(int values) {
  return values * 2 / Format::kPairs;
}

}  // namespace quire
