// The matrix instructions, with the register and memory layouts that the PTX manual gives.
#pragma once

#include "machine.h"

namespace sim {

// The float of each of a type's 65,536 codes.
using Values = const float*;
extern const Values kBf16Values, kFp16Values;

// Fails on a bank conflict too: no layout of Quire's should have one.
void load_matrices(uint32_t* matrices, const void* row, bool transposed);

uint32_t transpose(uint32_t matrix);

void mma(Values values, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);

void mma_bytes(int* d, const uint32_t* a, uint32_t b0, uint32_t b1);

// One lane's operands of a wgmma. With `held`, A is in registers. With `down`, the first operand
// that is in shared memory is MN-major.
struct Product {
  Values values;
  float* d;
  int columns;
  const uint32_t* held;
  uint64_t a, b;
  bool down, add;
};

// A group of products reads its operands when it is committed or when it is awaited, by chance.
void fence_products();
void start_product(const Product& product);
void commit_products();
void await_products(unsigned pending);

}  // namespace sim
