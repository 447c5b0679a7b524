#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <bitset>
#include <cstdlib>
#include <random>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace sim {

char* shared_memory;

namespace {

struct Thread {
  jmp_buf place;
  const uint16_t* awaited;
  uint16_t seen;
  bool started, running, slow, delayed;
  alignas(16) char stack[256 * 1024];

  bool ready() const { return running && !delayed && (!awaited || *awaited != seen); }
};

struct Warp {
  void* items[32];
  void (*act)(void* const*);
  int present;
  uint16_t meetings;
};

struct NamedBarrier {
  std::bitset<kMaxThreads> arrived;
  uint16_t phase = 0;
  int vote = -1;  // The last phase in which a thread said yes.
};

struct Block {
  Warp warps[kMaxThreads / 32] = {};
  NamedBarrier barriers[16] = {};
  int running = 0;
  bool awaited = false;
};

struct Cluster {
  Block blocks[kMaxCluster];
  std::vector<std::function<void()>> events;
  int first_block = 0, threads = 0, shared_bytes = 0, arrived = 0;
  uint16_t phase = 0;

  bool running() const { return blocks[0].running || blocks[1].running; }
};

alignas(1024) char memories[kMaxCluster][kMaxSharedBytes];
Thread threads[kMaxCluster * kMaxThreads];
Cluster cluster;
Block* block;
int current;
jmp_buf scheduler;
const std::function<void()>* body;
const char* const seed = getenv("QUIRE_TEST_SEED");
std::minstd_rand random(seed ? atoi(seed) : 1);
std::string failure;
uint64_t blocks_run = 0;
bool awaited_predecessor;
uint64_t early_releases;  // A bit for each kernel, with the last one's lowest.

Thread& self() { return threads[current]; }

void yield() {
  if (!_setjmp(self().place)) _longjmp(scheduler, 1);
}

// A fiber serves every launch, because making one costs a system call.
void fiber() {
  for (;;) {
    (*body)();
    self().running = false;
    --block->running;
    yield();
  }
}

void resume(int index) {
  const int rank = index >= int(blockDim.x);
  threadIdx = index - rank * blockDim.x, blockIdx = cluster.first_block + rank;
  block = cluster.blocks + rank, shared_memory = memories[rank];
  Thread& thread = threads[current = index];
  if (_setjmp(scheduler)) return;
  thread.awaited = nullptr;
  if (thread.started) _longjmp(thread.place, 1);
  thread.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = thread.stack, .ss_flags = 0, .ss_size = sizeof(thread.stack)};
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

// Gives each lane that is ready a turn, and says whether any was.
bool step_warp(int warp) {
  const int order = random() % 32;
  bool moved = false;
  for (int lane = 0; lane < 32 && failure.empty(); ++lane) {
    const int index = 32 * warp + (lane ^ order);
    if (threads[index].ready()) resume(index), moved = true;
  }
  return moved;
}

bool run_event() {
  if (cluster.events.empty()) return false;
  std::swap(cluster.events[random() % cluster.events.size()], cluster.events.back());
  cluster.events.back()();
  cluster.events.pop_back();
  return true;
}

// A warp runs for anything from one step to thousands, so each gets far ahead of the others.
bool run_some_warp() {
  const int warps = cluster.threads / 32, first = random() % warps;
  for (int i = 0; i < warps; ++i) {
    const int warp = (first + i) % warps;
    if (!step_warp(warp)) continue;
    for (int steps = 1 << random() % 12; steps > 0 && step_warp(warp);) --steps;
    return true;
  }
  return false;
}

// Ends the delays of one warp, and says whether any had one.
bool wake_some_warp() {
  const int warps = cluster.threads / 32, first = random() % warps;
  bool woken = false;
  for (int i = 0; i < warps && !woken; ++i) {
    Thread* lanes = threads + (first + i) % warps * 32;
    for (int lane = 0; lane < 32; ++lane) woken |= std::exchange(lanes[lane].delayed, false);
  }
  return woken;
}

// Half the warps have no slow lane. The others have all, all but the first, the first, or any.
uint32_t draw_slow_lanes() {
  const uint32_t kinds[] = {~0u, ~1u, 1u, uint32_t(random())};
  return coin() ? 0 : kinds[random() / 16 % 4];
}

void run_cluster(int first, int blocks, int shared_bytes) {
  ++blocks_run;
  cluster = {
      .first_block = first, .threads = blocks * int(blockDim.x), .shared_bytes = shared_bytes};
  for (int rank = 0; rank < blocks; ++rank) {
    cluster.blocks[rank].running = blockDim.x;
    memset(memories[rank], kPoison, shared_bytes);
  }
  for (unsigned i = 0, slow_lanes = 0; int(i) < cluster.threads; ++i) {
    if (i % 32 == 0) slow_lanes = draw_slow_lanes();
    threads[i].slow = slow_lanes >> i % 32 & 1;
    threads[i].delayed = false;
    threads[i].running = true;
    threads[i].awaited = nullptr;
  }
  while (cluster.running() && failure.empty()) {
    if (coin()) run_event();
    if (!run_some_warp() && !run_event() && !wake_some_warp()) failure = "deadlock";
  }
  if (!failure.empty()) return;
  if (!cluster.events.empty()) failure = "the block ended with a copy in flight";
  for (const Block& each : cluster.blocks) {
    for (const NamedBarrier& barrier : each.barriers) {
      if (barrier.arrived.any()) failure = "the block ended with a barrier half arrived at";
    }
  }
}

struct Trade {
  uint64_t given, taken;
  int from;
};

void trade(Trade* const* lanes) {
  for (int i = 0; i < 32; ++i) lanes[i]->taken = lanes[lanes[i]->from]->given;
}

void vote(uint32_t* const* lanes) {
  uint32_t bits = 0;
  for (int i = 0; i < 32; ++i) bits |= *lanes[i] << i;
  for (int i = 0; i < 32; ++i) *lanes[i] = bits;
}

void find_least(int* const* lanes) {
  int least = *lanes[0];
  for (int i = 0; i < 32; ++i) least = std::min(least, *lanes[i]);
  for (int i = 0; i < 32; ++i) *lanes[i] = least;
}

struct Arrival {
  NamedBarrier& barrier;
  unsigned count;
  uint16_t phase;
};

void arrive(Arrival* const* lanes) {
  NamedBarrier& barrier = lanes[0]->barrier;
  for (int i = 0; i < 32; ++i) {
    const int thread = threadIdx.x / 32 * 32 + i;
    require(&lanes[i]->barrier == &barrier, "a warp's lanes are at different barriers");
    require(!barrier.arrived[thread], "a warp arrived twice in one phase");
    barrier.arrived[thread] = true;
    lanes[i]->phase = barrier.phase;
  }
  if (barrier.arrived.count() == lanes[0]->count) barrier.arrived.reset(), ++barrier.phase;
}

}  // namespace

std::string run_grid(int blocks, int size, int count, int shared_bytes,
                     const std::function<void()>& kernel) {
  gridDim = blocks, blockDim = count, body = &kernel;
  failure.clear();
  awaited_predecessor = false, early_releases <<= 1;
  const bool backwards = coin();
  for (int i = 0; i < blocks; i += size) {
    run_cluster(backwards ? blocks - size - i : i, size, shared_bytes);
    if (failure.empty()) continue;
    for (Thread& thread : threads) thread.started = false;
    return "block " + std::to_string(blockIdx.x) + ": " + failure;
  }
  return awaited_predecessor ? "" : "the kernel ended before the previous one might have";
}

void fail(const char* rule) {
  failure = "thread " + std::to_string(threadIdx.x) + ": " + rule;
  _longjmp(scheduler, 1);
}

bool coin() { return random() >> 8 & 1; }

uint64_t block_serial() { return blocks_run; }

int thread_in_cluster() { return current; }

void* in_block(int rank, void* pointer) {
  require(cluster.blocks[rank].running, "the other block of the cluster has ended");
  return memories[rank] + shared_offset(pointer, 1, 1);
}

void sleep_until_changed(const uint16_t& counter) {
  self().awaited = &counter;
  self().seen = counter;
  yield();
}

void dawdle() {
  if (!self().slow || !coin()) return;
  self().delayed = true;
  yield();
}

void later(std::function<void()> event) { cluster.events.push_back(std::move(event)); }

void note_predecessor_awaited() { awaited_predecessor = block->awaited = true; }

void note_successor_released() { early_releases |= !block->awaited; }

bool released_early(int back) { return early_releases >> back & 1; }

uint32_t shared_offset(const void* pointer, int bytes, int alignment) {
  const int64_t offset = static_cast<const char*>(pointer) - shared_memory;
  require(offset >= 0 && offset + bytes <= cluster.shared_bytes, "outside shared memory");
  require(offset % alignment == 0, "misaligned shared memory");
  return offset;
}

void meet_untyped(void* mine, void (*act)(void* const*)) {
  Warp& warp = block->warps[threadIdx.x / 32];
  require(warp.present == 0 || warp.act == act, "a warp's lanes are at different instructions");
  warp.act = act;
  warp.items[threadIdx.x % 32] = mine;
  if (++warp.present < 32) return sleep_until_changed(warp.meetings);
  act(warp.items);
  warp.present = 0;
  ++warp.meetings;
}

void sync_warp() {
  meet_untyped(nullptr, [](void* const*) {});
}

uint64_t shuffle(uint64_t value, int from) {
  Trade mine = {value, 0, from};
  meet<Trade, trade>(mine);
  return mine.taken;
}

uint32_t ballot(bool value) {
  uint32_t bits = value;
  meet<uint32_t, vote>(bits);
  return bits;
}

int least_lane(int value) {
  meet<int, find_least>(value);
  return value;
}

bool any_thread(int id, int count, bool value) {
  NamedBarrier& barrier = block->barriers[id];
  const int phase = barrier.phase;
  if (value) barrier.vote = phase;
  named_barrier(id, count, true);
  const bool any = barrier.vote == phase;
  named_barrier(id, count, true);
  return any;
}

void named_barrier(int id, int count, bool wait) {
  Arrival mine = {block->barriers[id], unsigned(count), 0};
  meet<Arrival, arrive>(mine);
  if (wait && mine.barrier.phase == mine.phase) sleep_until_changed(mine.barrier.phase);
  dawdle();
}

void sync_cluster() {
  sync_warp();
  if (++cluster.arrived < cluster.threads) return sleep_until_changed(cluster.phase);
  cluster.arrived = 0, ++cluster.phase;
}

}  // namespace sim
