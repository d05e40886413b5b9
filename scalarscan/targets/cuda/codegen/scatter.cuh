// Scatters with no atomics, so that their sums have the same bits in every run.
//
// The entries of all of a kernel's scatters are laid end to end, and each warp sums its terms in a
// copy of its own. A block adds up the copies of its warps, and a second launch adds up the blocks.
// The terms of a scatter with too many entries for that are listed, for `segments.py` to sort.

__device__ inline int lane() { return threadIdx.x % 32; }

// The copies of one block. All of its threads must construct it, and call `store`.
struct Copies {
  double* first;
  int n_entries;

  __device__ Copies(char* workspace, long long n_entries) : n_entries(n_entries) {
    __shared__ double in_shared_memory[WARPS * MAX_SHARED_ENTRIES];
    first = workspace ? (double*)workspace + blockIdx.x * n_entries * WARPS : in_shared_memory;
    for (int i = threadIdx.x; i < WARPS * n_entries; i += blockDim.x) first[i] = 0;
    __syncthreads();
  }

  __device__ double* of_warp(int warp) const { return first + warp * n_entries; }

  // `sums` has a row for each entry, and a column for each block.
  __device__ void store(double* sums) const {
    __syncthreads();
    for (int entry = threadIdx.x; entry < n_entries; entry += blockDim.x) {
      double sum = 0;
      for (int warp = 0; warp < WARPS; ++warp) sum += of_warp(warp)[entry];
      sums[(long long)entry * gridDim.x + blockIdx.x] = sum;
    }
  }
};

// What one thread adds to one scatter, for one element. A thread past the last element adds nothing.
struct Term {
  // The scatter's place among the entries. It has none if its terms are listed.
  long long start, n_entries;
  int entry = -1;
  double value = 0;

  // `list` holds the positions of all `size` elements, and then their terms.
  __device__ void set(long long position, double term, void* list, long long at, long long size) {
    if (!n_entries) {
      ((long long*)list)[at] = position;
      ((double*)list)[size + at] = term;
    } else if ((unsigned long long)position < n_entries) {  // Any other has failed its check.
      entry = start + position;
      value = term;
    }
  }

  // The whole warp must call this. The first of the lanes that share an entry adds for them all.
  __device__ void add_to(const Copies& copies) {
    if (!n_entries) return;
    const unsigned peers = __match_any_sync(~0u, entry), earlier = (1u << lane()) - 1;
    // Each lane has summed its peers up to the lane `next`, and doubles that stretch in each round.
    int next = __ffs(peers & ~earlier & ~(1u << lane())) - 1;
    while (!__all_sync(~0u, next < 0)) {
      const double further = __shfl_sync(~0u, value, next & 31);
      const int beyond = __shfl_sync(~0u, next, next & 31);
      if (next >= 0) value += further, next = beyond;
    }
    if (entry >= 0 && !(peers & earlier)) copies.of_warp(threadIdx.x / 32)[entry] += value;
    __syncwarp();
  }
};
