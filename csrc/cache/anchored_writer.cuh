// The writer of anchored keys, whose numbers are those that PyTorch's encoder gives.
//
// One kernel stores the anchors, and the next encodes every token against its page's anchor as
// stored. So it does not matter which call brought a page's first token, or where in it.
#pragma once

#include "cache/rotation.cuh"
#include "cache/writer.cuh"

namespace quire::writer {

constexpr float kMaxKey = 57344;  // Keeps every sum that a reader forms within fp16.

// One thread's part of a token's keys. Those past the last head only keep their warp company.
struct KeyPart {
  int head, block;
  bool exists;

  // A multiple of 32.
  static QUIRE_ANYWHERE int threads(const WriteParams& params) {
    return round_up(params.kv_heads * params.head_size / 16, 32);
  }

  QUIRE_DEVICE KeyPart(const WriteParams& params, int thread) {
    const int blocks = params.head_size / kKeyBlock;
    exists = thread / 4 < params.kv_heads * blocks;
    head = exists ? thread / 4 / blocks : 0, block = thread / 4 % blocks;
  }

  // The lane's four 16-bit values of a quarter of its block.
  QUIRE_DEVICE uint2& in(char* row, int quarter) const {
    return reinterpret_cast<uint2*>(row)[16 * block + 4 * quarter + lane_id() % 4];
  }

  template <class T>
  QUIRE_DEVICE Channels scaled(const WriteParams& params) const {
    char* row = params.key.row(0, blockIdx.x, head);
    Channels key = Channels::of<T>([&](int quarter) { return in(row, quarter); });
    const float scale = params.k_scale.at(0, head, 1);
    QUIRE_UNROLL
    for (float& x : key.at) x /= scale;
    return key;
  }

  // A page whose first slot was never written has any bytes for an anchor. Those that are no number
  // become zeros, in the page too, since a share of zero would not stop them.
  QUIRE_DEVICE Channels anchor(const Cache& cache, int page) const {
    char* row = cache.anchors.row(page, 0, head);
    Channels stored = Channels::of<Fp16>([&](int quarter) { return in(row, quarter); });
    bool mended = false;
    QUIRE_UNROLL
    for (float& x : stored.at) {
      if (!(fabsf(x) < INFINITY)) x = 0, mended = true;
    }
    if (mended) [[unlikely]]
      store(row, stored);
    return stored;
  }

  QUIRE_DEVICE void store(char* row, const Channels& channels) const {
    QUIRE_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (exists) in(row, quarter) = channels.halves(quarter);
    }
  }
};

QUIRE_DEVICE Channels rotated(Channels key) {
  QUIRE_UNROLL
  for (float& x : key.at) x = x == x ? fminf(fmaxf(x, -kMaxKey), kMaxKey) : 0;
  key.rotate();
  return key;
}

struct AnchoredBlock {
  uint32_t codes[16], factors;
};

QUIRE_DEVICE float as_fp16(float x) { return ptx::to_float<Fp16>(ptx::pack<Fp16>(x, 0)); }

template <class Term>
QUIRE_DEVICE float total(Term term) {
  return Channels::reduce(term, [](float a, float b) { return a + b; });
}

struct Step {
  float size, inverse;

  explicit QUIRE_DEVICE Step(float wanted) : size(as_fp16(wanted)), inverse(size ? 1 / size : 0) {}

  QUIRE_DEVICE float level(float x) const {
    return fminf(fmaxf(rintf(x * inverse), -kZeroCode), kZeroCode - 1);
  }
};

// Levels run from -32 to 31, so the step's sign gives the longer side to the largest value. Of five
// steps that put it near the end, this keeps the least squared error.
QUIRE_DEVICE Step best_step(const Channels& rest) {
  const auto at = [&](int i) { return rest.at[i]; };
  const float top = Channels::reduce(at, [](float a, float b) { return fmaxf(a, b); });
  const float bottom = Channels::reduce(at, [](float a, float b) { return fminf(a, b); });
  Step best(0);
  float least_error = INFINITY;
#pragma unroll 1
  for (int attempt = 0; attempt < 5; ++attempt) {
    const float reach =
        32 + (attempt + 1) / 2 * (attempt % 2 ? -0.5f : 0.5f);  // 32, 31.5, 32.5, ...
    const Step step((top > -bottom ? top : bottom) / -reach);
    const float error = total([&](int i) {
      const float miss = step.level(at(i)) * step.size - at(i);  // The product is exact.
      return __fmul_rn(miss, miss);
    });
    if (error < least_error) best = step, least_error = error;
  }
  return best;
}

QUIRE_DEVICE AnchoredBlock encode_key(Channels key, const Channels& anchor) {
  // The share leaves the least to encode. An anchor that is no help, or is huge, gets next to none.
  const float length = total([&](int i) { return __fmul_rn(anchor.at[i], anchor.at[i]); });
  const float overlap = total([&](int i) { return __fmul_rn(key.at[i], anchor.at[i]); });
  const float share = as_fp16(length > 0 ? fminf(fmaxf(overlap / length, -2), 2) : 0);
  QUIRE_UNROLL
  for (int i = 0; i < 16; ++i) key.at[i] -= __fmul_rn(share, anchor.at[i]);

  const Step step = best_step(key);
  AnchoredBlock block = {{}, ptx::pack<Fp16>(step.size ? step.size : 0, share)};  // Never -0.
  QUIRE_UNROLL
  for (int i = 0; i < 16; ++i) block.codes[i] = int(step.level(key.at[i])) + kZeroCode;
  return block;
}

// One block for each token, in both kernels.
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    write_anchors(const __grid_constant__ WriteParams params) {
  ptx::await_and_release();
  const Slot slot(params);
  if (slot.token != 0) return;
  for (int i = threadIdx.x; i < KeyPart::threads(params); i += blockDim.x) {
    const KeyPart part(params, i);
    part.store(params.cache.anchors.row(slot.page, 0, part.head), rotated(part.scaled<T>(params)));
  }
}

template <class T, class Format>
__global__ void __launch_bounds__(kMaxThreads, 1)  // Or ptxas spills to fit a second block.
    write_anchored(const __grid_constant__ WriteParams params) {
  ptx::await_and_release();
  const Cache& cache = params.cache;
  const Slot slot(params);
  if (!slot.checked(params)) return;
  const int key_threads = KeyPart::threads(params), groups = params.head_size_v / 16;

  for (int i = threadIdx.x; i < key_threads + params.kv_heads * groups; i += blockDim.x) {
    if (i >= key_threads) {
      const int head = (i - key_threads) / groups, group = (i - key_threads) % groups;
      write_group<T, Format>(params, slot, false, head, group);
      continue;
    }
    const KeyPart part(params, i);
    const Channels key = part.scaled<T>(params);
    const AnchoredBlock block = encode_key(rotated(key), part.anchor(cache, slot.page));
    if (!part.exists) continue;
    count_saturated(params, key.at, kMaxKey);
    Format::store_key(cache, {slot.page, slot.token, part.head}, part.block, block.codes,
                      block.factors);
  }
}

}  // namespace quire::writer
