// Stands in for every header of csrc/ptx/.
#pragma once

#include <type_traits>

#include "base/params.h"
#include "base/types.cuh"
#include "copies.h"
#include "tensor_cores.h"

namespace quire::ptx {

template <class T>
sim::Values values() {
  return std::is_same_v<T, Bf16> ? sim::kBf16Values : sim::kFp16Values;
}

inline float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float log2(float x) { return log2f(flush(x)); }
inline float reciprocal(float x) { return flush(1 / flush(x)); }
inline float square_root(float x) { return sqrtf(flush(x)); }

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = (uint64_t(high) << 32 | low) >> 8 * (selector & 7);
    word |= uint32_t(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return word;
}

inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) { return a & mask | b & ~mask; }
inline uint32_t rotate_left(uint32_t word, int bits) { return std::rotl(word, bits); }

template <class T>
uint32_t narrow(float value) {
  if (value != value) return 0x7FFF;
  if (std::is_same_v<T, Fp16>) return std::bit_cast<uint16_t>(_Float16(value));
  const uint32_t bits = __float_as_uint(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class T>
uint32_t pack(float low, float high) {
  return narrow<T>(low) | narrow<T>(high) << 16;
}

template <class T>
float to_float(uint16_t bits) {
  return values<T>()[bits];
}

template <class T>
uint32_t multiply(uint32_t a, uint32_t b) {
  return pack<T>(to_float<T>(a) * to_float<T>(b), to_float<T>(a >> 16) * to_float<T>(b >> 16));
}

template <class T>
uint32_t larger_magnitude(uint32_t a, uint32_t b) {
  const auto half = [&](int shift) {
    return fmaxf(to_float<T>(a >> shift), fabsf(to_float<T>(b >> shift)));
  };
  return pack<T>(half(0), half(16));
}

inline uint32_t multiply_add_fp16(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) -> uint32_t {
    const double product = to_float<Fp16>(a >> shift) * to_float<Fp16>(b >> shift);  // Exact.
    return std::bit_cast<uint16_t>(_Float16(product + to_float<Fp16>(c >> shift)));
  };
  return half(0) | half(16) << 16;
}

constexpr bool kHasFp8 = true, kHasTma = true, kBlackwell = false, kCuda13 = false;

inline uint32_t e4m3_to_fp16(uint32_t word, int half) {
  const uint16_t codes = word >> 16 * half;
  const auto value = [](int code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    if ((code & 0x7F) == 0x7F) return NAN;
    const float size = exponent ? ldexpf(8 + mantissa, exponent - 10) : ldexpf(mantissa, -9);
    return code & 0x80 ? -size : size;
  };
  return pack<Fp16>(value(codes), value(codes >> 8));
}

inline uint16_t narrow_e4m3(float low, float high) {
  const auto code = [](float value) {
    if (value != value) return 0x7F;
    const float size = fminf(fabsf(value), 448);
    const int exponent = ilogbf(fmaxf(size, 0x1p-6f));
    return 8 * (exponent + 6) + int(lrintf(ldexpf(size, 3 - exponent))) | signbit(value) << 7;
  };
  return code(low) | code(high) << 8;
}

constexpr int kPortableSharedBytes = 99 * 1024;

template <class Storage>
Storage& shared_memory() {
  sim::shared_offset(sim::shared_memory, sizeof(Storage), 1);
  return *reinterpret_cast<Storage*>(sim::shared_memory);
}

inline uint32_t shared_address(const void* pointer) {
  return sim::shared_offset(pointer, 1, 1) | sim::thread_in_cluster() / blockDim.x << 24;
}
inline void release_successor() { sim::note_successor_released(); }
inline void forget_stale_reads() {}
inline int load_fresh(const int& from) { return from; }
inline void await_predecessor() { sim::note_predecessor_awaited(); }
inline void await_and_release() { await_predecessor(), release_successor(); }

using sim::Barrier, sim::commit_copies, sim::commit_products, sim::transpose;

inline void load_bytes(void* to, const void* from, int bytes, Barrier& barrier, bool = false) {
  sim::load_bytes(to, from, bytes, barrier);
}

template <int kBytes>
void copy_async(void* to, const void* from, bool live) {
  sim::copy_async(to, from, kBytes, live);
}

inline void prefetch_line(const void*) {}
inline void prefetch_near(const void*) {}

template <int kPending>
void await_copies() {
  sim::await_copies(kPending);
}

template <bool kTranspose>
void load_matrices(uint32_t (&m)[4], const uint4* row) {
  sim::load_matrices(m, row, kTranspose);
}

template <class T>
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  sim::mma(values<T>(), d, a, b0, b1);
}

inline void mma_bytes(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  sim::mma_bytes(d, a, b0, b1);
}

inline void fence_async_proxy() {}
inline void named_sync(int id, int threads) { sim::named_barrier(id, threads, true); }
inline bool named_any(int id, int threads, bool yes) { return sim::any_thread(id, threads, yes); }
inline void named_arrive(int id, int threads) { sim::named_barrier(id, threads, false); }

template <int kRegisters>
void shrink_registers() {
  sim::sync_warp();
}

template <int kRegisters>
void grow_registers() {
  sim::sync_warp();
}

inline void prefetch_map(const CUtensorMap&) {}

struct Corner {
  int column, head, token, page;
};

inline void prefetch_box(const CUtensorMap&, Corner, bool = false) {}

inline void load_box(void* to, const CUtensorMap& map, Barrier& barrier, Corner at, bool = false) {
  sim::load_box(to, map, barrier, {at.column, at.head, at.token, at.page},
                sim::thread_in_cluster() / blockDim.x);
}

inline void sync_pair() { sim::sync_cluster(); }

inline void arrive_in(int rank, Barrier& barrier) {
  static_cast<Barrier*>(sim::in_block(rank, &barrier))->arrive();
}

inline void load_box_for_pair(void* to, const CUtensorMap& map, Barrier& barrier, Corner at, bool) {
  for (int rank : {0, 1})
    sim::load_box(to, map, barrier, {at.column, at.head, at.token, at.page}, rank);
}

inline void begin_products() { sim::fence_products(); }

template <int kPending>
void await_products() {
  sim::await_products(kPending);
}

template <class Value, int kCount>
void pin(Value (&)[kCount]) {}

template <class T, bool kDown = false, int kSums>
void wgmma_shared(float (&d)[kSums], uint64_t a, uint64_t b, bool add) {
  sim::start_product({values<T>(), d, 2 * kSums, nullptr, a, b, kDown, add});
}

template <class T, bool kDown, int kSums>
void wgmma_held(float (&d)[kSums], const uint32_t* a, uint64_t b, bool add) {
  sim::start_product({values<T>(), d, 2 * kSums, a, 0, b, kDown, add});
}

}  // namespace quire::ptx
