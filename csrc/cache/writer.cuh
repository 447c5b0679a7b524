// The cache writer. Its bytes are those of vllm_plugin/core/formats/, so nothing here or in a
// format's `store` may be fused or approximated where that could change one.
#pragma once

#include "base/report.cuh"
#include "cache/format.cuh"
#include "ptx/block.cuh"

namespace quire::writer {

constexpr int kMaxThreads = 512;

// The values of one thread: 16 bytes of input, or the group of a block scale.
template <class Format>
constexpr int kValues = Format::kBlockScaled ? 16 : 8;

// Divides by the tensor's scale. NaN becomes zero, where it cannot spread to other tokens.
template <class T, int kCount>
QUIRE_DEVICE void load_scaled(float (&values)[kCount], const uint4* from, float scale) {
  QUIRE_UNROLL
  for (int chunk = 0; chunk < kCount / 8; ++chunk) {
    const uint4 loaded = from[chunk];
    const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
    QUIRE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float value = ptx::to_float<T>(words[i / 2] >> i % 2 * 16) / scale;
      values[8 * chunk + i] = value == value ? value : 0;
    }
  }
}

template <int kCount>
QUIRE_DEVICE void count_saturated(const WriteParams& params, const float (&values)[kCount],
                                  float largest) {
  int count = 0;
  QUIRE_UNROLL
  for (const float value : values) count += fabsf(value) > largest;
  if (count && params.saturated) atomicAdd(params.saturated, count);
}

// Where this block's token goes. `token` is -1 if that is nowhere in the cache.
struct Slot {
  int64_t given;
  int page = 0, token = -1;

  explicit QUIRE_DEVICE Slot(const WriteParams& params)
      : given(params.narrow_slots ? static_cast<const int*>(params.slots)[blockIdx.x]
                                  : static_cast<const int64_t*>(params.slots)[blockIdx.x]) {
    const Cache& cache = params.cache;
    const int pages = params.page_limit ? least(*params.page_limit, cache.pages) : cache.pages;
    if (given < 0 || given >= int64_t(pages) * cache.page_size) return;
    page = int(given / cache.page_size), token = int(given % cache.page_size);
  }

  // Whether it may be written. If not, and it is not the padding's -1, that is reported.
  QUIRE_DEVICE bool checked(const WriteParams& params) const {
    if (token < 0 && given != -1) report(params.fault, FaultKind::kSlot, -1, blockIdx.x, given);
    return token >= 0;
  }
};

// One thread's values, of a key or of a value.
template <class T, class Format>
QUIRE_DEVICE void write_group(const WriteParams& params, const Slot& slot, bool key, int head,
                              int group) {
  constexpr int kCount = kValues<Format>;
  const Cache& cache = params.cache;
  const char* row = (key ? params.key : params.value).row(0, blockIdx.x, head);
  const uint4* from = reinterpret_cast<const uint4*>(row) + group * (kCount / 8);
  char* to = (key ? cache.k : cache.v).row(slot.page, slot.token, head);
  if constexpr (kQuantised<Format>) {
    float values[kCount];
    load_scaled<T>(values, from, (key ? params.k_scale : params.v_scale).at(0, head, 1));
    count_saturated(params, values, Format::largest());
    char* scales = (key ? cache.k_scales : cache.v_scales).row(slot.page, slot.token, head);
    Format::store(values, to, scales, group);
  } else {
    reinterpret_cast<uint4*>(to)[group] = *from;
  }
}

// One block for each token.
template <class T, class Format>
__global__ void __launch_bounds__(kMaxThreads)
    write_cache(const __grid_constant__ WriteParams params) {
  ptx::await_and_release();
  const Slot slot(params);
  if (!slot.checked(params)) return;
  const int key_groups = params.head_size / kValues<Format>,
            groups = key_groups + params.head_size_v / kValues<Format>;

  for (int i = threadIdx.x; i < params.kv_heads * groups; i += blockDim.x) {
    const bool key = i % groups < key_groups;
    write_group<T, Format>(params, slot, key, i / groups, i % groups - (key ? 0 : key_groups));
  }
}

}  // namespace quire::writer
