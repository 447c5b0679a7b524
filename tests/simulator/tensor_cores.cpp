#include "tensor_cores.h"

#include <bit>
#include <deque>
#include <utility>
#include <vector>

#include "copies.h"

namespace sim {
namespace {

template <class Decode>
Values tabulate(Decode decode) {
  float* values = new float[1 << 16];
  for (uint32_t code = 0; code < 1 << 16; ++code) values[code] = decode(code);
  return values;
}

void unpack(Values values, uint32_t pair, float& low, float& high) {
  low = values[pair & 0xFFFF], high = values[pair >> 16];
}

// A lane's four registers of a 16x16 left operand.
void unpack_left(Values values, const uint32_t* registers, int lane, float (&a)[16][16]) {
  for (int m = 0; m < 4; ++m) {
    float* at = &a[lane / 4 + m % 2 * 8][lane % 4 * 2 + m / 2 * 8];
    unpack(values, registers[m], at[0], at[1]);
  }
}

// Adds a times b, or stores it, in the sums of each lane.
template <int kWidth, class Sums>
void multiply(const float (&a)[16][16], const float (&b)[16][kWidth], int columns, bool add,
              Sums sums_of) {
  for (int row = 0; row < 16; ++row) {
    for (int first = 0; first < columns; first += 8) {
      float line[8] = {};
      for (int k = 0; k < 16; ++k) {
        for (int n = 0; n < 8; ++n) line[n] += a[row][k] * b[k][first + n];
      }
      for (int n = 0; n < 8; ++n) {
        float& sum = sums_of(row % 8 * 4 + n / 2)[first / 2 + row / 8 * 2 + n % 2];
        sum = add ? sum + line[n] : line[n];
      }
    }
  }
}

struct MatrixLoad {
  uint32_t* matrices;
  const uint16_t* row;

  template <bool kTransposed>
  static void run(MatrixLoad* const* lanes) {
    for (int m = 0; m < 4; ++m) {
      const auto at = [&](int row, int column) -> uint32_t {
        return kTransposed ? lanes[8 * m + column]->row[row] : lanes[8 * m + row]->row[column];
      };
      int banks = 0;
      for (int row = 0; row < 8; ++row) {
        banks |= 1 << shared_offset(lanes[8 * m + row]->row, 16, 16) / 16 % 8;
      }
      require(banks == 0xFF, "ldmatrix has a bank conflict");
      for (int i = 0; i < 32; ++i) {
        lanes[i]->matrices[m] = at(i / 4, i % 4 * 2) | at(i / 4, i % 4 * 2 + 1) << 16;
      }
    }
  }
};

void transpose_lanes(uint32_t* const* lanes) {
  uint16_t m[8][8];
  for (int i = 0; i < 32; ++i) memcpy(&m[i / 4][i % 4 * 2], lanes[i], 4);
  for (int i = 0; i < 32; ++i) *lanes[i] = m[i % 4 * 2][i / 4] | m[i % 4 * 2 + 1][i / 4] << 16;
}

struct Mma {
  Values values;
  float* d;
  const uint32_t* a;
  uint32_t b[2];

  static void run(Mma* const* lanes) {
    float a[16][16], b[16][8];
    for (int i = 0; i < 32; ++i) {
      unpack_left(lanes[i]->values, lanes[i]->a, i, a);
      for (int half = 0; half < 2; ++half) {
        const int k = 8 * half + i % 4 * 2;
        unpack(lanes[i]->values, lanes[i]->b[half], b[k][i / 4], b[k + 1][i / 4]);
      }
    }
    multiply(a, b, 8, true, [&](int lane) { return lanes[lane]->d; });
  }
};

struct ByteMma {
  int* d;
  const uint32_t* a;
  uint32_t b[2];

  static void run(ByteMma* const* lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int row = lane / 4, column = lane % 4 * 2 + i % 2;
        for (int k = 0; k < 32; ++k) {
          const int part = k % 16 / 4, shift = k % 4 * 8;
          lanes[lane]->d[i] += uint8_t(lanes[4 * row + part]->a[k / 16 * 2 + i / 2] >> shift) *
                               int8_t(lanes[4 * column + part]->b[k / 16] >> shift);
        }
      }
    }
  }
};

struct Descriptor {
  uint32_t start, leading, stride;

  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3FFF) << 4),
        leading((bits >> 16 & 0x3FFF) << 4),
        stride((bits >> 32 & 0x3FFF) << 4) {
    require((bits & ~0x3FFF3FFF3FFFull) == 1ull << 62,
            "a descriptor is not for a 128-byte swizzle");
    require(start % 1024 + 32 <= 128, "a descriptor starts within a swizzle pattern");
  }

  // Calls `use(mn - first, k, code)` for `count` rows or columns.
  template <class Use>
  void read(bool down, int first, int count, Use use) const {
    for (int k = 0; k < 16; k += down ? 1 : 8) {
      for (int mn = 0; mn < count; mn += down ? 8 : 1) {
        const uint16_t* codes = down ? mn_major(first + mn, k) : k_major(first + mn, k);
        for (int i = 0; i < 8; ++i) use(down ? mn + i : mn, down ? k : k + i, codes[i]);
      }
    }
  }

  // The eight values from (mn, k) on, along K or along MN.
  const uint16_t* k_major(int mn, int k) const {
    return at(mn / 8 * stride + mn % 8 * 128 + 2 * k);
  }
  const uint16_t* mn_major(int mn, int k) const {
    return at(mn / 64 * leading + mn % 64 * 2 + k / 8 * stride + k % 8 * 128);
  }

  const uint16_t* at(uint32_t offset) const {
    const char* codes = shared_memory + swizzled(start + offset);
    shared_offset(codes, 16, 16);
    return reinterpret_cast<const uint16_t*>(codes);
  }
};

using WarpProduct = std::array<Product, 32>;

// This warp's 16 rows.
void run(const WarpProduct& lanes) {
  const Product& product = lanes[0];
  const Descriptor right(product.b);
  static float a[16][16], b[16][256];
  if (product.held) {
    for (int i = 0; i < 32; ++i) unpack_left(product.values, lanes[i].held, i, a);
  } else {
    const Descriptor left(product.a);
    const int first = threadIdx.x / 32 % 4 * 16;
    left.read(product.down, first, 16,
              [&](int m, int k, uint16_t code) { a[m][k] = product.values[code]; });
  }
  right.read(product.held && product.down, 0, product.columns,
             [&](int n, int k, uint16_t code) { b[k][n] = product.values[code]; });
  multiply(a, b, product.columns, product.add, [&](int lane) { return lanes[lane].d; });
}

struct Pipeline {
  std::vector<WarpProduct> open;
  std::deque<std::vector<WarpProduct>> groups;
  bool fenced = false;
  uint64_t block = 0;

  static Pipeline& mine() {
    static Pipeline pipelines[kMaxCluster * kMaxThreads / 32];
    Pipeline& pipeline = pipelines[thread_in_cluster() / 32];
    if (pipeline.block != block_serial()) pipeline = {.block = block_serial()};
    return pipeline;
  }

  static void start(Product* const* lanes) {
    require(mine().fenced, "wgmma without a fence since the last group");
    WarpProduct& product = mine().open.emplace_back();
    for (int i = 0; i < 32; ++i) product[i] = *lanes[i];
  }

  static void commit(void* const*) {
    Pipeline& self = mine();
    self.fenced = false;
    self.groups.push_back(std::exchange(self.open, {}));
    if (!coin()) return;
    for (auto& group : self.groups) {
      for (const WarpProduct& product : std::exchange(group, {})) run(product);
    }
  }

  static void await(unsigned* const* pending) {
    for (auto& groups = mine().groups; groups.size() > *pending[0]; groups.pop_front()) {
      for (const WarpProduct& product : groups.front()) run(product);
    }
  }
};

}  // namespace

const Values kBf16Values = tabulate([](uint32_t code) { return std::bit_cast<float>(code << 16); });
const Values kFp16Values = tabulate([](uint16_t code) { return std::bit_cast<_Float16>(code); });

void load_matrices(uint32_t* matrices, const void* row, bool transposed) {
  MatrixLoad load = {matrices, static_cast<const uint16_t*>(row)};
  if (transposed) return meet<MatrixLoad, MatrixLoad::run<true>>(load);
  meet<MatrixLoad, MatrixLoad::run<false>>(load);
}

uint32_t transpose(uint32_t matrix) {
  meet<uint32_t, transpose_lanes>(matrix);
  return matrix;
}

void mma_bytes(int* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  ByteMma mine = {d, a, {b0, b1}};
  meet<ByteMma, ByteMma::run>(mine);
}

void mma(Values values, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Mma mine = {values, d, a, {b0, b1}};
  meet<Mma, Mma::run>(mine);
}

void fence_products() {
  meet_untyped(nullptr, [](void* const*) { Pipeline::mine().fenced = true; });
}

void start_product(const Product& product) {
  Product mine = product;
  meet<Product, Pipeline::start>(mine);
}

void commit_products() { meet_untyped(nullptr, Pipeline::commit); }

void await_products(unsigned pending) { meet<unsigned, Pipeline::await>(pending); }

}  // namespace sim
