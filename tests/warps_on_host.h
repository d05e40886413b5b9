// Enough of CUDA's execution model to run a kernel on the host. warps_on_host.cpp implements it.

#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __shared__ static thread_local
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __ffs __builtin_ffs
#define __popc __builtin_popcount

struct alignas(16) uint4 { unsigned words[4]; };
inline uint4 __ldcs(const uint4* at) { return *at; }
inline void __stcs(uint4* at, uint4 value) { *at = value; }

inline unsigned atomicAdd(unsigned* at, unsigned n) { return __atomic_fetch_add(at, n, __ATOMIC_SEQ_CST); }
inline void atomicMin(int* at, int value) { if (value < *at) *at = value; }
inline void atomicMax(int* at, int value) {
  for (int seen = *at; value > seen;) seen = __sync_val_compare_and_swap(at, seen, value);
}

constexpr int warpSize = 32;
struct Index { unsigned x; };
extern __thread Index threadIdx, blockIdx;
extern Index gridDim, blockDim;

bool __syncthreads_or(bool vote);
void __syncthreads();
bool __all_sync(unsigned mask, bool vote);
inline void __syncwarp() { __all_sync(~0u, true); }
unsigned __match_any_sync(unsigned mask, int value);
unsigned long long shuffle(unsigned long long word, int lane);

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  unsigned long long word = 0;
  memcpy(&word, &value, sizeof(T));
  word = shuffle(word, lane);
  memcpy(&value, &word, sizeof(T));
  return value;
}

void launch(unsigned blocks, unsigned threads, void (*kernel)(long long*), long long* arguments);
