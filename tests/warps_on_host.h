// Enough of CUDA's execution model to run a kernel on the host. warps_on_host.cpp implements it.

#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __shared__ static thread_local
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 { unsigned words[4]; };
inline uint4 __ldcs(const uint4* at) { return *at; }
inline void __stcs(uint4* at, uint4 value) { *at = value; }

inline unsigned atomicAdd(unsigned* at, unsigned n) { return __atomic_fetch_add(at, n, __ATOMIC_SEQ_CST); }
inline void atomicMin(int* at, int value) { if (value < *at) *at = value; }
inline void atomicMax(int* at, int value) { if (value > *at) *at = value; }

struct Index { unsigned x; };
extern __thread Index threadIdx, blockIdx;
extern Index gridDim, blockDim;

bool __syncthreads_or(bool vote);
void __syncthreads();
bool __all_sync(unsigned mask, bool vote);
unsigned __shfl_sync(unsigned mask, unsigned word, int lane);

void launch(unsigned blocks, unsigned threads, void (*kernel)(long long*), long long* arguments);
