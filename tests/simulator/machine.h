// A GPU's threads as fibers. Clusters run one after another, and their warps in a seeded random
// order. Some warps and lanes of each block are slow, and fall as far behind at a barrier as the
// others let them. Code that leans on timing thus gives wrong numbers or a reported deadlock.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <string>

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

constexpr int kMaxThreads = 512, kMaxCluster = 2, kMaxSharedBytes = 227 * 1024;

// Unwritten shared memory, and that of a copy in flight: NaN in every float format but E2M1.
constexpr int kPoison = 0xFF;

// Returns why the grid failed, or nothing.
std::string run_grid(int blocks, int cluster, int threads, int shared_bytes,
                     const std::function<void()>& kernel);

[[noreturn]] void fail(const char* rule);

inline void require(bool holds, const char* rule) {
  if (!holds) fail(rule);
}

bool coin();

// Differs for every cluster that has run.
uint64_t block_serial();

// Of the running thread, below kMaxCluster * kMaxThreads.
int thread_in_cluster();

void sleep_until_changed(const uint16_t& counter);

// A slow thread may stop here until no other can go on.
void dawdle();

// Runs `event` at some later time, as a copy engine would.
void later(std::function<void()> event);

void note_predecessor_awaited();
void note_successor_released();

// Whether a block of the kernel `back` before the last released its successor before it had waited.
bool released_early(int back);

extern char* shared_memory;  // The running block's.

// The same place in the shared memory of a block of the cluster, which must still be running.
void* in_block(int rank, void* pointer);

// The offset of `bytes` of shared memory, which must be within the block's and so aligned.
uint32_t shared_offset(const void* pointer, int bytes, int alignment);

// Every lane of the warp brings an item to the same `act`, which then runs once on all 32.
void meet_untyped(void* mine, void (*act)(void* const*));

template <class Item, void (*kAct)(Item* const*)>
void meet(Item& mine) {
  meet_untyped(&mine, [](void* const* lanes) { kAct(reinterpret_cast<Item* const*>(lanes)); });
}

void sync_warp();

// The value of another lane.
uint64_t shuffle(uint64_t value, int from);

// A bit for each lane that says yes.
uint32_t ballot(bool value);
int least_lane(int value);

// With a named barrier.
bool any_thread(int id, int threads, bool value);

void named_barrier(int id, int threads, bool wait);
void sync_cluster();

}  // namespace sim
