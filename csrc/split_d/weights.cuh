// The buffer in shared memory through which the score consumer passes its weights to the two value
// consumers.
#pragma once

#include "attention/softmax.cuh"
#include "cache/strip.cuh"
#include "ptx/barrier.cuh"

namespace quire::hopper {

// Each thread has one. Every thread arrives, and at mbarriers, since racecheck follows neither a
// lane that speaks for its warp nor bar.arrive.
class BufferBarrier {
 public:
  struct Barriers {
    ptx::Barrier given, free;

    QUIRE_DEVICE void init() { given.init(128), free.init(2 * 128); }
  };

  explicit QUIRE_DEVICE BufferBarrier(Barriers& barriers) : barriers_(barriers) {}

  static QUIRE_DEVICE int thread() { return opaque(threadIdx.x) % 128; }

  // The score consumer writes between these two.
  QUIRE_DEVICE void await_free() const { barriers_.free.await(!odd_); }
  QUIRE_DEVICE void give() { barriers_.given.arrive(), odd_ = !odd_; }

  // A value consumer reads between these two.
  QUIRE_DEVICE void await_given() const { barriers_.given.await(odd_); }
  QUIRE_DEVICE void free() { barriers_.free.arrive(), odd_ = !odd_; }

  // These wait for the other warps of the same warpgroup.
  static QUIRE_DEVICE void meet_scores() { ptx::named_sync(kScores, 128); }
  static QUIRE_DEVICE bool any_score(bool yes) { return ptx::named_any(kScores, 128, yes); }
  static QUIRE_DEVICE void meet_values(int half) { ptx::named_sync(kValues + half, 128); }

 private:
  enum { kScores = 1, kValues };  // 0 is __syncthreads.

  Barriers& barriers_;
  bool odd_ = false;
};

// With queries down the products, thread i of each warpgroup has the same rows and keys, and
// registers pass as they are. A piece's totals follow its last weights.
struct DownBuffer {
  union {
    uint4 weights[4][128];  // Of 16 keys each.
    Totals<2> totals[128];
  };
  float2 shrink[32];  // For the sums so far, of the two rows of four lanes.
};

// With queries across, the weights are an operand in shared memory: one set, or one for each part.
template <int kRows, int kSets>
struct AcrossBuffer {
  union {
    Tile<kRows, 64> weights[kSets];
    float results[16]
                 [512];  // With the totals, the value consumers have this to turn their sums in.
  };
  float shrink[kRows];
  Totals<kRows> totals;
  float of_warps[4][kRows];  // The score consumer's own.
};

}  // namespace quire::hopper
