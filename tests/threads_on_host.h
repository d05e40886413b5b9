// Runs a CUDA kernel whose threads do not depend on their number, as blocks of one thread.

#include <math.h>
#include <string.h>
#define __device__
#define __forceinline__ inline
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#define __popc __builtin_popcount
struct Index { unsigned x; };
static const Index threadIdx{0}, blockDim{1};
constexpr int warpSize = 1;
static Index blockIdx, gridDim;
static void __syncthreads() {}
static void __syncwarp() {}
static unsigned __match_any_sync(unsigned, int) { return 1; }
static void atomicMax(int* at, int value) { if (value > *at) *at = value; }

static void launch(int blocks, int, void (*kernel)(long long*), long long* arguments) {
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) kernel(arguments);
}
