// The 16-bit types of queries, and the config lines as types.
#pragma once

#include <vector>

#include "base/layer.h"

namespace quire {

// Values travel as pairs in 32-bit words, so these only name a type.
struct Bf16 {
  static constexpr const char* kName = "bf16";
  static constexpr int kMantissa = 7, kBias = 127;
};

struct Fp16 {
  static constexpr const char* kName = "fp16";
  static constexpr int kMantissa = 10, kBias = 15;
};

template <int HeadSize, bool Paged, bool Causal, bool Local, bool Sink, bool Lse, bool B16>
struct PrefillVariant {
  static_assert(Paged || !B16, "b16 is a policy for pages");
  static constexpr const char* kKind = "prefill";
  static constexpr Phase kPhase = kPrefill;
  static constexpr int kHeadSize = HeadSize;
  static constexpr bool kPaged = Paged, kCausal = Causal, kLocal = Local;
  static constexpr bool kSink = Sink, kLse = Lse, kB16 = B16;
  static constexpr bool kMayGroup = Paged;  // Whether its rows may be several requests'.
  static constexpr bool kLatent = false, kSparse = false;
  static constexpr int kRows = 64;  // If the split-D kernel serves it.

  static std::vector<int> fields() { return {HeadSize, Paged, Causal, Local, Sink, Lse, B16}; }
};

template <int QGroup, int HeadSize, int PageSize, bool Causal, bool Local, bool Sink>
struct DecodeVariant {
  static constexpr const char* kKind = "decode";
  static constexpr Phase kPhase = kDecode;
  static constexpr int kQGroup = QGroup, kHeadSize = HeadSize, kPageSize = PageSize;
  static constexpr bool kPaged = true, kCausal = Causal, kLocal = Local;
  static constexpr bool kSink = Sink, kLse = true, kMayGroup = false;
  static constexpr bool kLatent = false, kSparse = false;

  static std::vector<int> fields() { return {QGroup, HeadSize, PageSize, Causal, Local, Sink}; }
};

// Its masks are left to run time, where they cost nothing beside so long a row.
template <int Rows, bool Sparse, bool Prefill>
struct LatentVariant {
  static constexpr const char* kKind = "latent";
  static constexpr Phase kPhase = Prefill ? kPrefill : kDecode;
  static constexpr int kRows = Rows;
  static constexpr bool kLatent = true, kSparse = Sparse, kMayGroup = Prefill, kPaged = true;
  static constexpr bool kCausal = false, kLocal = true, kSink = true, kLse = true;

  static std::vector<int> fields() { return {Rows, Sparse, Prefill}; }
};

}  // namespace quire
