// A warpgroup's asynchronous tensor-core instructions: 64 rows, 16 deep, 2 * kSums columns.
#pragma once

#include <type_traits>

#include "base/params.h"
#include "base/types.cuh"
#include "ptx/operand_lists.cuh"

namespace quire::ptx {

// Comes between other uses of a product's registers and its first wgmma.
QUIRE_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

QUIRE_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the kPending newest groups.
template <int kPending>
QUIRE_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of these registers across a fence or a wait.
template <class Value, int kCount>
QUIRE_DEVICE void pin(Value (&registers)[kCount]) {
  QUIRE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(registers[i])::"memory");
    } else {
      asm volatile("" : "+r"(registers[i])::"memory");
    }
  }
}

// clang-format off
#define QUIRE_WGMMA(TYPE, N, SUMS, INPUTS, ADD, LAYOUT, ...)                     \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " ADD ", 0;\n"              \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE   \
               " {" QUIRE_LIST_##SUMS "}, " INPUTS ", add, 1, 1, " LAYOUT ";\n}" \
               : QUIRE_SUMS_##SUMS : __VA_ARGS__, "r"(int(add)))
#define QUIRE_SHARED(...) QUIRE_WGMMA(__VA_ARGS__, "l"(a), "l"(b), "n"(int(kDown)))
#define QUIRE_HELD(...) \
  QUIRE_WGMMA(__VA_ARGS__, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kDown)))
#define QUIRE_SHAPE(FORM, N, SUMS, ...)                                        \
  if constexpr (kSums == SUMS) {                                               \
    if constexpr (std::is_same_v<T, Bf16>) FORM("bf16", N, SUMS, __VA_ARGS__); \
    else FORM("f16", N, SUMS, __VA_ARGS__);                                    \
  } else

// d (+)= a times b. Both are in shared memory, with the summed dimension along their rows,
// or else down a.
template <class T, bool kDown = false, int kSums>
QUIRE_DEVICE void wgmma_shared(float (&d)[kSums], uint64_t a, uint64_t b, bool add) {
  QUIRE_SHAPE(QUIRE_SHARED, 16, 8, "%8, %9", "%11", "%10, 0")
  QUIRE_SHAPE(QUIRE_SHARED, 32, 16, "%16, %17", "%19", "%18, 0")
  QUIRE_SHAPE(QUIRE_SHARED, 64, 32, "%32, %33", "%35", "%34, 0")
  QUIRE_SHAPE(QUIRE_SHARED, 80, 40, "%40, %41", "%43", "%42, 0")
  QUIRE_SHAPE(QUIRE_SHARED, 112, 56, "%56, %57", "%59", "%58, 0")
  QUIRE_SHAPE(QUIRE_SHARED, 128, 64, "%64, %65", "%67", "%66, 0")
  static_assert(kSums < 0, "list this width");
}

// d (+)= a times b. `a` is four registers laid out as for mma; the summed dimension runs down b,
// or else along its rows.
template <class T, bool kDown, int kSums>
QUIRE_DEVICE void wgmma_held(float (&d)[kSums], const uint32_t* a, uint64_t b, bool add) {
  QUIRE_SHAPE(QUIRE_HELD, 16, 8, "{%8, %9, %10, %11}, %12", "%14", "%13")
  QUIRE_SHAPE(QUIRE_HELD, 32, 16, "{%16, %17, %18, %19}, %20", "%22", "%21")
  QUIRE_SHAPE(QUIRE_HELD, 64, 32, "{%32, %33, %34, %35}, %36", "%38", "%37")
  QUIRE_SHAPE(QUIRE_HELD, 128, 64, "{%64, %65, %66, %67}, %68", "%70", "%69")
  QUIRE_SHAPE(QUIRE_HELD, 192, 96, "{%96, %97, %98, %99}, %100", "%102", "%101")
  QUIRE_SHAPE(QUIRE_HELD, 256, 128, "{%128, %129, %130, %131}, %132", "%134", "%133")
  static_assert(kSums < 0, "list this width");
}
// clang-format on

}  // namespace quire::ptx
