#include "copies.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <utility>

namespace sim {
namespace {

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  int bytes;
  unsigned group;

  void land() const { from ? memcpy(to, from, bytes) : memset(to, 0, bytes); }
};

struct Queue {
  std::deque<Copy> copies;
  unsigned committed = 0;
  uint64_t block = 0;
  std::shared_ptr<std::deque<Copy>> handed;  // The last that barriers wait for, until they land.
};

// Copies that a thread of an earlier block left behind are dropped.
Queue& queue() {
  static Queue queues[kMaxCluster * kMaxThreads];
  Queue& mine = queues[thread_in_cluster()];
  if (mine.block != block_serial()) mine.copies.clear(), mine.block = block_serial();
  return mine;
}

}  // namespace

void copy_async(void* to, const void* from, int bytes, bool live) {
  shared_offset(to, bytes, bytes);
  require(uintptr_t(from) % bytes == 0, "cp.async from a misaligned address");
  memset(to, kPoison, bytes);
  queue().copies.push_back({to, live ? from : nullptr, bytes, queue().committed});
}

void commit_copies() { ++queue().committed; }

void await_copies(unsigned pending) {
  auto& [copies, committed, block, handed] = queue();
  for (; !copies.empty() && committed - copies.front().group > pending; copies.pop_front()) {
    copies.front().land();
  }
}

void Barrier::init(int arrivals) {
  shared_offset(this, 8, 8);
  bytes_ = phase_ = 0;
  arrivals_ = pending_ = arrivals;
}

void Barrier::arrive_expecting(int bytes) {
  // Poison makes `arrivals_` negative.
  require(pending_ > 0 && pending_ <= arrivals_, "an mbarrier did not expect this arrival");
  --pending_;
  receive(-bytes);
}

void Barrier::arrive_after_copies() {
  auto& [copies, committed, block, handed] = queue();
  if (!copies.empty() || !handed)
    handed = std::make_shared<std::deque<Copy>>(std::exchange(copies, {}));
  later([this, batch = handed] {
    for (const Copy& copy : std::exchange(*batch, {})) copy.land();
    arrive();
  });
}

void Barrier::receive(int bytes) {
  bytes_ -= bytes;
  if (pending_ == 0 && bytes_ == 0) pending_ = arrivals_, ++phase_;
}

void Barrier::await(int parity) {
  for (dawdle(); phase_ % 2 == parity; dawdle()) sleep_until_changed(phase_);
}

void load_box(void* to, const CUtensorMap& map, Barrier& barrier, std::array<int, 4> corner,
              int rank) {
  const int rows = map.box[1] * map.box[2] * map.box[3];
  const uint32_t offset = shared_offset(to, 128 * rows, 1024);
  require(corner[0] >= 0 && corner[0] % 8 == 0, "a box starts off a 16-byte boundary");
  char* memory = static_cast<char*>(in_block(rank, shared_memory));
  Barrier* landed = static_cast<Barrier*>(in_block(rank, &barrier));
  memset(memory + offset, kPoison, 128 * rows);
  later([=] {
    for (int row = 0; row < rows; ++row) {
      int64_t from = 2 * corner[0], columns = std::clamp<int64_t>(map.sizes[0] - corner[0], 0, 64);
      for (int d = 1, rest = row; d < 4; rest /= map.box[d++]) {
        const int64_t at = int64_t(corner[d]) + rest % map.box[d];
        if (at < 0 || at >= map.sizes[d]) columns = 0;
        from += at * map.strides[d];
      }
      char line[128] = {};
      if (columns) memcpy(line, map.data + from, 2 * columns);
      for (int byte = 0; byte < 128; byte += 16) {
        memcpy(memory + swizzled(offset + 128 * row + byte), line + byte, 16);
      }
    }
    landed->receive(128 * rows);
  });
}

void load_bytes(void* to, const void* from, int bytes, Barrier& barrier) {
  shared_offset(to, bytes, 16);
  require((uintptr_t(from) | bytes) % 16 == 0, "a bulk copy is off a 16-byte boundary");
  memset(to, kPoison, bytes);
  later([=, &barrier] { memcpy(to, from, bytes), barrier.receive(bytes); });
}

}  // namespace sim
