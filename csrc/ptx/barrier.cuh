// How Hopper's warp roles meet: mbarriers, named barriers and the register budget.
#pragma once

#include "ptx/block.cuh"

namespace quire::ptx {

// A phase ends when all arrivals, and all bytes that they announced, are in.
class Barrier {
 public:
  QUIRE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  QUIRE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  QUIRE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once the cp.async copies that this thread has started have landed.
  QUIRE_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

#define QUIRE_AWAIT(SLEEP)                                             \
  asm volatile(                                                        \
      "{\n.reg .pred ended;\nagain:\n"                                 \
      "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1" SLEEP \
      ";\n@!ended bra again;\n}" ::"r"(address()),                     \
      "r"(parity)                                                      \
      : "memory")

  // Waits until the phase of this parity has ended. A new barrier passes for parity 1.
  QUIRE_DEVICE void await(int parity) { QUIRE_AWAIT(""); }

  // As `await`, for a thread that is seldom in a hurry: it sleeps, and leaves the scheduler alone.
  QUIRE_DEVICE void await_idly(int parity) { QUIRE_AWAIT(", 1000000"); }
#undef QUIRE_AWAIT

  // Whether `await` would pass at once.
  QUIRE_DEVICE bool ended(int parity) {
    uint32_t answer;
    asm volatile(
        "{\n.reg .pred ended;\n"
        "mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
        "selp.b32 %0, 1, 0, ended;\n}"
        : "=r"(answer)
        : "r"(address()), "r"(parity)
        : "memory");
    return answer;
  }

  QUIRE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Orders this thread's shared-memory accesses before later ones by TMA and wgmma.
QUIRE_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

QUIRE_DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// As `named_sync`, and whether any of the threads says yes.
QUIRE_DEVICE bool named_any(int id, int threads, bool yes) {
  uint32_t any;
  asm volatile(
      "{\n.reg .pred yes;\nsetp.ne.b32 yes, %3, 0;\nbar.red.or.pred yes, %1, %2, yes;\n"
      "selp.b32 %0, 1, 0, yes;\n}"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(int(yes))
      : "memory");
  return any;
}

QUIRE_DEVICE void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
QUIRE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
QUIRE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace quire::ptx
