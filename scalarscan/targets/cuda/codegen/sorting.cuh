// A counting sort of one tile. It uses no atomics, so its order is the same in every run.

template <class KeyOf> __device__ inline const unsigned short* sort_tile(int n, KeyOf key_of) {
  __shared__ unsigned short order[MAX_TILE], ranks[MAX_TILE], counts[MAX_THREADS / 32][KEYS], totals[KEYS];
  __shared__ unsigned char keys[MAX_TILE];
  const int warps = blockDim.x / warpSize, warp = threadIdx.x / warpSize, lane = threadIdx.x % warpSize;

  // Each warp counts and ranks its own elements. One that is still at work reads only `order`.
  for (int key = lane; key < KEYS; key += warpSize) counts[warp][key] = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < n; i += blockDim.x) keys[i] = key_of(i);
  __syncwarp();
  for (int i = threadIdx.x; i - lane < n; i += blockDim.x) {
    const int key = i < n ? keys[i] : -1;
    const unsigned peers = __match_any_sync(~0u, key);
    const int ahead = __popc(peers & ((1u << lane) - 1));
    if (i < n) ranks[i] = counts[warp][key] + ahead;
    __syncwarp();
    if (i < n && !ahead) counts[warp][key] += __popc(peers);
    __syncwarp();
  }
  __syncthreads();
  for (int key = threadIdx.x; key < KEYS; key += blockDim.x) {
    int total = 0;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) total += counts[other][key];
    totals[key] = total;
  }
  __syncthreads();

  // Each count becomes the place where those elements start.
  for (int key = threadIdx.x; key < KEYS; key += blockDim.x) {
    if (!totals[key]) continue;
    int start = 0;
    for (int lower = 0; lower < key; ++lower) start += totals[lower];
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const int count = counts[other][key];
      counts[other][key] = start;
      start += count;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) order[counts[warp][keys[i]] + ranks[i]] = i;
  __syncthreads();
  return order;
}
