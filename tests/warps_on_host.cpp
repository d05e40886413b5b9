// The threads of a block are fibers that yield at barriers, and a few blocks run at once, each on a
// thread of the host. This file is compiled once, so that no kernel pays for its headers.

#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.

#include "warps_on_host.h"

#include <setjmp.h>
#include <ucontext.h>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

__thread Index threadIdx, blockIdx;
Index gridDim, blockDim;

struct Barrier { unsigned arrived, generation, any, votes[2]; };
struct Fiber { jmp_buf resume; bool finished; };
struct Block {
  std::function<void()> kernel;
  jmp_buf scheduler;
  Fiber fibers[1024];
  Barrier whole, warps[32];
  unsigned long long words[1024];
};
static __thread Block* block;

// `swapcontext` would make a system call at every switch.
static void switch_to(jmp_buf to, jmp_buf from) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

// Waits for `size` threads, and returns whether any of them voted.
static bool wait_at(Barrier& barrier, unsigned size, bool vote) {
  const unsigned generation = barrier.generation;
  barrier.any |= vote;
  if (++barrier.arrived == size) {
    barrier.votes[generation % 2] = barrier.any;
    barrier.arrived = barrier.any = 0;
    ++barrier.generation;
  }
  while (barrier.generation == generation) switch_to(block->scheduler, block->fibers[threadIdx.x].resume);
  return barrier.votes[generation % 2];
}

bool __syncthreads_or(bool vote) { return wait_at(block->whole, blockDim.x, vote); }
void __syncthreads() { __syncthreads_or(false); }
bool __all_sync(unsigned, bool vote) { return !wait_at(block->warps[threadIdx.x / 32], 32, !vote); }

unsigned long long shuffle(unsigned long long word, int lane) {
  block->words[threadIdx.x] = word;
  __syncwarp();
  word = block->words[threadIdx.x / 32 * 32 + (lane & 31)];
  __syncwarp();
  return word;
}

unsigned __match_any_sync(unsigned, int value) {
  block->words[threadIdx.x] = value;
  __syncwarp();
  unsigned peers = 0;
  for (int lane = 0; lane < 32; ++lane)
    peers |= unsigned(block->words[threadIdx.x / 32 * 32 + lane] == block->words[threadIdx.x]) << lane;
  __syncwarp();
  return peers;
}

static void run_fiber() {
  block->fibers[threadIdx.x].finished = false;
  block->kernel();
  block->fibers[threadIdx.x].finished = true;
  _longjmp(block->scheduler, 1);
}

constexpr size_t STACK = 64 << 10;

static void start_fiber(char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  context.uc_link = nullptr;
  makecontext(&context, run_fiber, 0);
  if (!_setjmp(block->scheduler)) setcontext(&context);
}

static void run_blocks(std::atomic<unsigned>* next, std::function<void()> kernel) {
  const std::unique_ptr<char[]> stacks(new char[STACK * blockDim.x]);
  Block own{kernel};
  block = &own;
  while ((blockIdx.x = (*next)++) < gridDim.x) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) start_fiber(&stacks[STACK * threadIdx.x]);
    for (bool busy = true; busy;) {
      busy = false;
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
        if (Fiber& fiber = own.fibers[threadIdx.x]; !fiber.finished) {
          busy = true;
          switch_to(fiber.resume, own.scheduler);
        }
    }
  }
}

void launch(unsigned blocks, unsigned threads, void (*kernel)(long long*), long long* arguments) {
  gridDim.x = blocks, blockDim.x = threads;
  std::atomic<unsigned> next(0);
  std::vector<std::thread> workers;
  for (unsigned i = 0; i < blocks && i < 3; ++i) workers.emplace_back(run_blocks, &next, [=] { kernel(arguments); });
  for (auto& worker : workers) worker.join();
}
