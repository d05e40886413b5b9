// The code that all strategies share. `Row` is generated for each kernel, and computes its steps.

// The elements that one thread has loaded. Its team starts at `step`, and holds `left` steps.
struct Held {
  Element elements[LOADS][ITEMS];
  int left;

  __device__ __forceinline__ Held(const Row& row, long long step, bool is_last = false) {
    left = clamped(row.length - step, TEAM_STEPS);
    if (IS_UNROLLED && left == TEAM_STEPS) {
#pragma unroll
      for (int load = 0; load < LOADS; ++load)
        row.load(step + offset_in(load), ITEMS, elements[load], is_last);
    } else {
#pragma unroll
      for (int load = 0; load < LOADS; ++load)
        row.load(step + offset_in(load), count(load), elements[load], is_last);
    }
  }
  // Item `i` of the load exists if `i` is less than this count. The count is not clamped to
  // [0, ITEMS], because the assembler of CUDA 13.0 miscompiles a comparison that follows a clamp.
  __device__ int count(int load) const { return left == TEAM_STEPS ? ITEMS : left - offset_in(load); }
};

// Calls `body(held)`. The case `is_whole` gets its own copy of the code, with no bounds checks.
template <class Body> __device__ __forceinline__ void specialized(Held held, bool is_whole, Body body) {
  if (IS_UNROLLED && is_whole) {
    held.left = TEAM_STEPS;
    body(held);
  } else {
    body(held);
  }
}

template <class Body> __device__ __forceinline__ void with_elements(const Held& held, Body body) {
  specialized(held, __all_sync(0xffffffff, held.left == TEAM_STEPS), body);
}

// Takes up to `count` steps from `state` on, and stores what they emit.
__device__ inline State take_steps(
    Row& row, State state, const Prepared (&prepared)[ITEMS], long long step, int count) {
  Emitted emitted[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (i < count) state = row.step(state, prepared[i], emitted[i]);
  row.store(step, count, emitted);
  return state;
}

__device__ inline void prepare(const Row& row, const Held& held, int load, Prepared (&prepared)[ITEMS]) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (i < held.count(load)) prepared[i] = row.prepare(held.elements[load][i]);
}

// The summary of the first `count` steps, which means nothing if there are none.
__device__ inline Summary summarize(const Row& row, const Prepared (&prepared)[ITEMS], int count) {
  Summary run = {};
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (i < count) run = i ? row.combine(run, row.lift(prepared[i])) : row.lift(prepared[i]);
  return run;
}

// Stores the results that need the final state, for the `span` steps of one team from `first` on.
// The loop runs backwards, because the first pass left the last steps in the cache.
__device__ inline void second_pass(const Row& row, State final, long long first, long long span) {
  if (!HAS_SECOND_PASS) return;
  const Settled settled = row.settle(final);
  for (long long step = first + span - TEAM_STEPS; step >= first; step -= TEAM_STEPS)
    with_elements(Held(row, step, true), [&](const Held& held) {
#pragma unroll
      for (int load = 0; load < LOADS; ++load) {
        Finished finished[ITEMS];
#pragma unroll
        for (int i = 0; i < ITEMS; ++i)
          if (i < held.count(load)) finished[i] = row.finish(settled, held.elements[load][i]);
        row.store(step + offset_in(load), held.count(load), finished);
      }
    });
}
