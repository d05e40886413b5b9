// A scan. From the summaries of a tile, each thread finds its first state and then takes its steps.
//
// Without SPLIT a block takes the tiles of its rows in turn. With SPLIT each tile has its own
// block, which finds its first state by decoupled look-back (Merrill and Garland, 2016). Whichever
// earlier state the block finds, it applies the later summaries one by one, so the bits of the
// result do not depend on timing.

constexpr int TILE_STEPS = TEAMS * TEAM_STEPS;
using TeamRuns = const Summary (*)[ACROSS];

// A value that one block posts and others wait for. Each word carries its own flag, so no fence is
// needed, and no value of the data can be taken for "not yet".
template <class T> struct Mailbox {
  volatile unsigned long long slots[Words<T>::size];

  __device__ void post(const T& value) {
    const auto packed = Words<T>::of(value);
#pragma unroll
    for (int i = 0; i < packed.size; ++i) slots[i] = 1ull << 32 | packed.words[i];
  }
  __device__ bool peek(T& value) const {
    Words<T> packed;
    unsigned long long flags = ~0ull;
#pragma unroll
    for (int i = 0; i < packed.size; ++i) {
      const unsigned long long slot = slots[i];
      packed.words[i] = slot;
      flags &= slot;
    }
    value = packed.value();
    return flags >> 32;
  }
};

struct Posted {
  Mailbox<Summary> summary;
  Mailbox<State> state_after;
};

// Finds the state before `tile`. `posted` is the row's record for this tile, and lies `pitch`
// records after the record for the previous tile. `runs` are the summaries of the tile's teams.
__device__ inline State look_back(
    const Row& row, long long tile, Posted* posted, long long pitch, TeamRuns runs) {
  constexpr int WINDOW = ALONG < 256 ? ALONG : 256;
  __shared__ Summary summaries[WINDOW][ACROSS];
  __shared__ State found[ACROSS];
  __shared__ int nearest[ACROSS];
  const int back = along(), own = across();
  const bool leads = back == 0, is_awaited = (tile + 1) * TILE_STEPS < row.length;

  Summary whole = runs[0][own];
  if (leads && is_awaited) {
    for (int i = 1; i < TEAMS; ++i) whole = row.combine(whole, runs[i][own]);
    posted->summary.post(whole);
  }
  const bool looks = tile > 0 && row.length > 0;
  if (leads) nearest[own] = looks ? WINDOW : -1;
  __syncthreads();

  // This cannot deadlock: earlier tiles drew their tickets first, so their blocks are running.
  State state = {};
  bool has_summary = false;
  do {
    if (looks && back < WINDOW && back < tile) {
      const Posted& earlier = posted[-(back + 1) * pitch];
      Summary summary;
      bool has_state;
      do {
        has_state = earlier.state_after.peek(state);
        if (!has_summary && (has_summary = earlier.summary.peek(summary))) summaries[back][own] = summary;
      } while (!has_summary);
      if (has_state) atomicMin(&nearest[own], back);
    }
    __syncthreads();
  } while (__syncthreads_or(nearest[own] == WINDOW));

  if (back == (looks ? nearest[own] : 0)) {
    if (!looks) state = row.init();
    for (int i = back - 1; i >= 0; --i) state = row.apply(state, summaries[i][own]);
    found[own] = state;
  }
  __syncthreads();
  if (leads && is_awaited) posted->state_after.post(row.apply(found[own], whole));
  return found[own];
}

// Runs the tile that starts at step `first`. `state_before(runs)` gives its first state. Returns
// the state after it, if the row goes on.
template <class StateBefore>
__device__ __forceinline__ State scan_tile(Row& row, const Held& held, long long first, StateBefore state_before) {
  __shared__ Summary runs[TEAMS][ACROSS];
  const long long start = first + team() * TEAM_STEPS;

  // Missing steps come last in a tile, so if a thread has any steps, all earlier threads are full.
  Prepared prepared[LOADS][ITEMS];
  Summary so_far[LOADS];
#pragma unroll
  for (int load = 0; load < LOADS; ++load) {
    prepare(row, held, load, prepared[load]);
    so_far[load] = summarize(row, prepared[load], held.count(load));
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2) {
      const Summary earlier = from_member(so_far[load], member() - distance);
      if (member() >= distance && held.count(load) > 0) so_far[load] = row.combine(earlier, so_far[load]);
    }
  }
  if (TEAMS > 1 || SPLIT) {
    __syncthreads();
    if (member() == TEAM - 1 && held.left == TEAM_STEPS) {
      Summary run = so_far[0];
#pragma unroll
      for (int load = 1; load < LOADS; ++load) run = row.combine(run, so_far[load]);
      runs[team()][across()] = run;
    }
    __syncthreads();
  }

  State after = state_before(runs), state = after;
  if (TEAMS > 1) {
    const int whole_teams = clamped((row.length - first) / TEAM_STEPS, TEAMS);
    for (int i = 0; i < (SPLIT && team() < whole_teams ? team() : whole_teams); ++i) {
      after = row.apply(after, runs[i][across()]);
      if (i < team()) state = after;
    }
  }
#pragma unroll
  for (int load = 0; load < LOADS; ++load) {
    const int count = held.count(load);
    const long long step = start + offset_in(load);
    const State reached = count > 0 ? row.apply(state, so_far[load]) : state;
    const State previous = from_member(reached, member() - 1);
    const State last = take_steps(row, member() ? previous : state, prepared[load], step, count);
    if (step < row.length && row.length <= step + ITEMS) row.store_final(last);
    state = from_member(reached, TEAM - 1);
  }
  return TEAMS > 1 ? after : state;
}

// Whether every thread of the block has all its steps in the tile that starts at `first`.
__device__ inline bool is_whole(const Arguments& arguments, long long band, long long first) {
  return first + TILE_STEPS <= arguments.shape[0] && (band + 1) * ACROSS <= arguments.rows;
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) scalarscan_kernel(const Arguments arguments) {
  Totals totals = {};
  if (SPLIT) {
    __shared__ unsigned ticket;
    if (threadIdx.x == 0) ticket = atomicAdd((unsigned*)arguments.workspace, 1);
    __syncthreads();
    const unsigned bands = arguments.bands;
    const long long tile = ticket / bands, index = ticket % bands * (long long)ACROSS + across();
    const long long pitch = arguments.bands * ACROSS;
    Posted* const posted = (Posted*)(arguments.workspace + 8) + tile * pitch + index;
    Row row(arguments, index, totals);
    const long long first = tile * TILE_STEPS;
    const auto state_before = [&](TeamRuns runs) { return look_back(row, tile, posted, pitch, runs); };
    specialized(Held(row, first + team() * TEAM_STEPS), is_whole(arguments, ticket % bands, first),
                [&](const Held& held) { scan_tile(row, held, first, state_before); });
    totals.store(arguments, ticket);
    return;
  }
  for (long long band = blockIdx.x; band < arguments.bands; band += gridDim.x) {
    Row row(arguments, band * ACROSS + across(), totals);
    State state = row.init();
    if (arguments.shape[0] == 0 && along() == 0) row.store_final(state);
    const auto state_before = [&](TeamRuns) { return state; };
    Held next(row, team() * TEAM_STEPS);
    for (long long first = 0; first < arguments.shape[0]; first += TILE_STEPS) {
      const Held current = next;
      const long long following = first + TILE_STEPS + team() * TEAM_STEPS;
      if (PREFETCHES) next = Held(row, following);
      specialized(current, is_whole(arguments, band, first),
                  [&](const Held& held) { state = scan_tile(row, held, first, state_before); });
      if (!PREFETCHES) next = Held(row, following);
    }
  }
  totals.store(arguments, blockIdx.x);
}
