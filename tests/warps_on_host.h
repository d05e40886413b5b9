// Enough of CUDA's execution model to run a kernel on the host. The threads of a block are fibers
// that yield at barriers, and a few blocks run at once, each on a thread of the host.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __shared__ static thread_local
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 { unsigned words[4]; };
static uint4 __ldcs(const uint4* at) { return *at; }
static void __stcs(uint4* at, uint4 value) { *at = value; }

struct Index { unsigned x; };
static thread_local Index threadIdx, blockIdx;
static Index gridDim, blockDim;

struct Barrier { unsigned arrived, generation, any, votes[2]; };
static thread_local struct {
  ucontext_t scheduler;
  std::vector<ucontext_t> fibers;
  std::vector<bool> finished;
  Barrier whole, warps[32];
  unsigned words[1024];
} block;

// Waits for `size` threads, and returns whether any of them voted.
static bool wait_at(Barrier& barrier, unsigned size, bool vote = false) {
  const unsigned generation = barrier.generation;
  barrier.any |= vote;
  if (++barrier.arrived == size) {
    barrier.votes[generation % 2] = barrier.any;
    barrier.arrived = barrier.any = 0;
    ++barrier.generation;
  }
  while (barrier.generation == generation) swapcontext(&block.fibers[threadIdx.x], &block.scheduler);
  return barrier.votes[generation % 2];
}

static bool __syncthreads_or(bool vote) { return wait_at(block.whole, blockDim.x, vote); }
static void __syncthreads() { __syncthreads_or(false); }
static bool __all_sync(unsigned, bool vote) { return !wait_at(block.warps[threadIdx.x / 32], 32, !vote); }

static unsigned __shfl_sync(unsigned mask, unsigned word, int lane) {
  block.words[threadIdx.x] = word;
  __all_sync(mask, true);
  word = block.words[threadIdx.x / 32 * 32 + (lane & 31)];
  __all_sync(mask, true);
  return word;
}

static unsigned atomicAdd(unsigned* at, unsigned n) { return __atomic_fetch_add(at, n, __ATOMIC_SEQ_CST); }
static void atomicMin(int* at, int value) { if (value < *at) *at = value; }
static void atomicMax(int* at, int value) { if (value > *at) *at = value; }

static std::function<void()> call_kernel;

static void fiber() {
  call_kernel();
  block.finished[threadIdx.x] = true;
}

static void run_blocks(std::atomic<unsigned>* next) {
  constexpr size_t STACK = 64 << 10;
  const std::unique_ptr<char[]> stacks(new char[STACK * blockDim.x]);
  block.fibers.resize(blockDim.x);
  while ((blockIdx.x = (*next)++) < gridDim.x) {
    block.finished.assign(blockDim.x, false);
    for (unsigned i = 0; i < blockDim.x; ++i) {
      getcontext(&block.fibers[i]);
      block.fibers[i].uc_stack = {&stacks[STACK * i], 0, STACK};
      block.fibers[i].uc_link = &block.scheduler;
      makecontext(&block.fibers[i], fiber, 0);
    }
    for (bool busy = true; busy;) {
      busy = false;
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
        if (!block.finished[threadIdx.x]) {
          busy = true;
          swapcontext(&block.scheduler, &block.fibers[threadIdx.x]);
        }
    }
  }
}

static void launch(unsigned blocks, unsigned threads, std::function<void()> kernel) {
  gridDim.x = blocks, blockDim.x = threads, call_kernel = kernel;
  std::atomic<unsigned> next(0);
  std::vector<std::thread> workers;
  for (unsigned i = 0; i < blocks && i < 3; ++i) workers.emplace_back(run_blocks, &next);
  for (auto& worker : workers) worker.join();
}
