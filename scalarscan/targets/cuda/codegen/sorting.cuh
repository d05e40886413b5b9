// A counting sort of one tile, whose order is the same in every run.
//
// A key has the element's path through the branches, above SIZE_BITS for its size. The paths that
// occur in a tile share out the bins, so that with few of them each can tell many sizes apart.

constexpr int PATHS = 1 << PATH_BITS, BINS = 2 * PATHS, BINS_IN_GROUP = 16;

template <class KeyOf> __device__ inline const unsigned short* sort_tile(int n, KeyOf key_of) {
  __shared__ unsigned short keys[MAX_TILE], ranks[MAX_TILE], order[MAX_TILE];
  __shared__ unsigned short counts[MAX_THREADS / 32][BINS], of_bin[BINS], first_bin[PATHS], size_mask[PATHS];
  __shared__ unsigned of_group[BINS / BINS_IN_GROUP];
  __shared__ bool occurs[PATHS];
  const int warps = blockDim.x / warpSize, warp = threadIdx.x / warpSize, lane = threadIdx.x % warpSize;

  // A warp that is still at work on the last tile reads only `order`, which is written last.
  for (int bin = lane; bin < BINS; bin += warpSize) counts[warp][bin] = 0;
  for (int i = threadIdx.x; i < PATHS; i += blockDim.x) {
    occurs[i] = false;
    if (i < BINS / BINS_IN_GROUP) of_group[i] = 0;
  }
#pragma unroll 4
  for (int i = threadIdx.x; i < n; i += blockDim.x) keys[i] = key_of(i);
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) occurs[keys[i] >> SIZE_BITS] = true;
  __syncthreads();
  for (int path = threadIdx.x; path < PATHS; path += blockDim.x) {
    if (!occurs[path]) continue;
    int before = 0, all = 0, bins = 1 << SIZE_BITS;
#pragma unroll 8
    for (int other = 0; other < PATHS; ++other) all += occurs[other], before += occurs[other] & (other < path);
    while (bins * all > BINS) bins /= 2;
    first_bin[path] = before * bins, size_mask[path] = bins - 1;
  }
  __syncthreads();

  // Each warp counts its elements in each bin, and so ranks them.
  for (int i = threadIdx.x; i - lane < n; i += blockDim.x) {
    const int key = i < n ? keys[i] : 0, path = key >> SIZE_BITS;
    const int bin = i < n ? first_bin[path] + (key & size_mask[path]) : -1;
    const unsigned peers = __match_any_sync(~0u, bin);
    const int ahead = __popc(peers & ((1u << lane) - 1));
    if (i < n) keys[i] = bin, ranks[i] = counts[warp][bin] + ahead;
    __syncwarp();
    if (i < n && !ahead) counts[warp][bin] += __popc(peers);
    __syncwarp();
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) {
    unsigned total = 0;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) total += counts[other][bin];
    of_bin[bin] = total;
    if (total) atomicAdd(&of_group[bin / BINS_IN_GROUP], total);
  }
  __syncthreads();

  // Each count becomes the place where those elements start.
  for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) {
    if (!of_bin[bin]) continue;
    int start = 0;
#pragma unroll 1
    for (int group = 0; group < bin / BINS_IN_GROUP; ++group) start += of_group[group];
#pragma unroll 1
    for (int lower = bin - bin % BINS_IN_GROUP; lower < bin; ++lower) start += of_bin[lower];
#pragma unroll 1
    for (int other = 0; other < warps; ++other) {
      const int count = counts[other][bin];
      counts[other][bin] = start;
      start += count;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) order[counts[warp][keys[i]] + ranks[i]] = i;
  __syncthreads();
  return order;
}
