#include "grid.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

namespace shim {
namespace {

// swapcontext would make a system call at each of many millions of switches.
using Registers = std::array<void*, 5>;

[[noreturn, gnu::noinline]] void jump(Registers& to) { __builtin_longjmp(to.data(), 1); }

// With a `fresh` context, starts that in place of going `to`.
void save_and_jump(Registers& from, Registers& to, const ucontext_t* fresh) {
  if (__builtin_setjmp(from.data()) != 0) return;
  if (fresh != nullptr) setcontext(fresh);
  jump(to);
}

// Through a pointer, or the compiler would keep values in registers that it sees no one touch.
const volatile auto switch_over = save_and_jump;

struct Barrier {
  unsigned expected = 0;
  unsigned arrived = 0;
  unsigned round = 0;

  void open_if_full() {
    if (arrived < expected) return;
    arrived = 0;
    ++round;
  }
};

struct Warp {
  Barrier barrier;
  alignas(16) std::array<std::array<std::byte, 32 * kMostExchanged>, 2> slots{};
};

struct Block {
  unsigned index = 0;
  Barrier barrier;
  std::array<Warp, 32> warps;
  struct alignas(1024) Page {
    std::array<std::byte, 1024> bytes;
  };
  std::vector<Page> shared;
};

struct Fiber {
  static constexpr size_t kStackBytes = 64 << 10;

  Registers registers{};
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  Block* block = nullptr;  // null once the thread has ended
  unsigned thread = 0;
  const Barrier* awaited = nullptr;
  unsigned awaited_round = 0;
  bool has_yielded = false;
  std::vector<Body> deferred;
  std::deque<std::vector<Body>> committed;

  [[nodiscard]] Warp& warp() const { return block->warps[thread / 32]; }
  [[nodiscard]] bool can_run() const {
    return block != nullptr && !has_yielded &&
           (awaited == nullptr || awaited->round != awaited_round);
  }
};

thread_local Registers scheduler;
thread_local std::deque<Fiber> fibers;
thread_local Fiber* running = nullptr;
thread_local const Body* current_body = nullptr;

void suspend() { switch_over(running->registers, scheduler, nullptr); }

void fiber_main() {
  for (;;) {
    suspend();
    (*current_body)();
    for (Barrier* barrier : {&running->block->barrier, &running->warp().barrier}) {
      --barrier->expected;
      barrier->open_if_full();
    }
    running->block = nullptr;
    running->committed.clear();
  }
}

void add_fiber() {
  running = &fibers.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = running->stack.get(), .ss_flags = 0, .ss_size = Fiber::kStackBytes};
  makecontext(&context, fiber_main, 0);
  switch_over(scheduler, running->registers, &context);
}

void meet(Barrier& barrier) {
  running->awaited = &barrier;
  running->awaited_round = barrier.round;
  ++barrier.arrived;
  barrier.open_if_full();
  suspend();
}

// Returns whether any of its threads ran.
bool run_warp(size_t first_fiber) {
  bool has_run = false;
  for (size_t lane = 0; lane < 32; ++lane) fibers[first_fiber + lane].has_yielded = false;
  for (size_t lane = 0, idle = 0; idle < 32; lane = (lane + 1) % 32, ++idle) {
    running = &fibers[first_fiber + lane];
    if (!running->can_run()) continue;
    running->awaited = nullptr;
    threadIdx.x = running->thread;
    blockIdx.x = running->block->index;
    shared_memory = reinterpret_cast<std::byte*>(running->block->shared.data());
    switch_over(scheduler, running->registers, nullptr);
    has_run = true;
    idle = -1;
  }
  return has_run;
}

void run_blocks(std::vector<Block>& blocks, size_t shared_bytes) {
  const size_t count = blocks.size() * blockDim.x;
  while (fibers.size() < count) add_fiber();
  for (size_t k = 0; k < count; ++k) {
    Fiber& fiber = fibers[k];
    fiber.block = &blocks[k / blockDim.x];
    fiber.thread = k % blockDim.x;
    ++fiber.block->barrier.expected;
    ++fiber.warp().barrier.expected;
  }
  const size_t padded = blocks[0].shared.size() * sizeof(Block::Page);
  for (Block& block : blocks) std::memset(block.shared.data(), 0xff, padded);
  for (unsigned pass = blocks[0].index;; ++pass) {
    bool has_run = false;
    for (size_t first = 0; first < count; first += 32) {
      has_run |= run_warp(pass % 3 == 0 ? count - 32 - first : first);
    }
    if (!has_run) break;
  }
  for (const Block& block : blocks) {
    if (block.barrier.expected > 0) fault("threads wait at barriers that will never open");
    const auto* const bytes = reinterpret_cast<const unsigned char*>(block.shared.data());
    if (std::any_of(bytes + shared_bytes, bytes + padded, [](int byte) { return byte != 0xff; })) {
      fault("a block wrote past its shared memory");
    }
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, bool together,
              const Body& body) {
  gridDim.x = blocks;
  blockDim.x = threads;
  current_body = &body;
  std::vector<Block> alive(together ? blocks : 1);
  for (Block& block : alive) block.shared.resize(shared_bytes / sizeof(Block::Page) + 2);
  for (unsigned left = blocks; left > 0;) {
    for (Block& block : alive) block.index = --left;
    run_blocks(alive, shared_bytes);
  }
}

void fault(const char* what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what);
  std::abort();
}

void meet_block() { meet(running->block->barrier); }

void yield() {
  running->has_yielded = true;
  suspend();
}

void defer(Body work) { running->deferred.push_back(std::move(work)); }

void commit() { running->committed.push_back(std::exchange(running->deferred, {})); }

void complete(size_t pending) {
  for (auto& groups = running->committed; groups.size() > pending; groups.pop_front()) {
    for (const Body& work : groups.front()) work();
  }
}

// Two sets of slots take turns: no lane can start a third exchange before all have left the first.
const void* exchange_bytes(const void* value, size_t bytes) {
  Warp& warp = running->warp();
  if (warp.barrier.expected != 32) fault("a warp-wide instruction met a lane that has ended");
  std::byte* const slots = warp.slots[warp.barrier.round % 2].data();
  std::memcpy(slots + lane() * bytes, value, bytes);
  meet(warp.barrier);
  return slots;
}

}  // namespace shim
