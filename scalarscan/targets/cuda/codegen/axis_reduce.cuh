// A reduction. Each team summarises `span` consecutive steps, and the summaries combine in order.
//
// With SPLIT a row is cut into pieces, with a block for each. One launch leaves the summaries of
// the pieces in the workspace, and a second launch combines them and computes the results.

struct Run {
  Summary summary;
  int exists;
};

__device__ inline Run joined(const Row& row, Run earlier, Run later) {
  if (earlier.exists && later.exists) later.summary = row.combine(earlier.summary, later.summary);
  if (!later.exists) later = earlier;
  return later;
}

// Rounding errors grow with the number of runs joined in sequence, so runs are joined in batches.
struct Batches {
  static constexpr int SIZE = 32;
  Run complete, recent;
  int count;

  __device__ void add(const Row& row, Run run) {
    recent = joined(row, recent, run);
    if (++count < SIZE) return;
    *this = {total(row)};
  }

  __device__ Run total(const Row& row) const { return joined(row, complete, recent); }
};

// Joins the runs of a team's members, in order. Each member gets the same bits.
__device__ inline Run of_team(const Row& row, Run run) {
#pragma unroll
  for (int distance = 1; distance < TEAM; distance *= 2)
    run = joined(row, from_member(run, member() & ~distance), from_member(run, member() | distance));
  return run;
}

__device__ inline Run of_list(const Row& row, const Run* runs, int size) {
  const int share = (size + TEAM - 1) / TEAM;
  Batches batches = {};
  for (int i = member() * share; i < size && i < (member() + 1) * share; ++i)
    batches.add(row, runs[i]);
  return of_team(row, batches.total(row));
}

// Joins the runs of a row's teams, in order. The whole block must call it.
__device__ inline Run of_teams(const Row& row, Run run) {
  if (TEAMS == 1) return run;
  __shared__ Run runs[ACROSS][TEAMS];
  __syncthreads();
  if (member() == 0) runs[across()][team()] = run;
  __syncthreads();
  return of_list(row, runs[across()], TEAMS);
}

// Joins this team's share of the runs of a row's pieces.
__device__ inline Run of_share(const Row& row, const Run* runs, int size) {
  const int share = (size + TEAMS - 1) / TEAMS, first = team() * share;
  return of_list(row, runs + first, size - first < share ? size - first : share);
}

// Summarises the steps of this thread's row that belong to its team.
__device__ inline Run of_span(const Row& row, long long first, long long span) {
  Batches batches = {};
  for (long long step = first; step < first + span; step += TEAM_STEPS)
    with_elements(Held(row, step), [&](const Held& held) {
      Run own = {};
#pragma unroll
      for (int load = 0; load < LOADS; ++load) {
        Prepared prepared[ITEMS];
        prepare(row, held, load, prepared);
        const Run next = {summarize(row, prepared, held.count(load)), held.count(load) > 0};
        own = joined(row, own, COMMUTES ? next : of_team(row, next));
      }
      batches.add(row, own);
    });
  return COMMUTES ? of_team(row, batches.total(row)) : batches.total(row);
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) scalarscan_kernel(const Arguments arguments) {
  const bool summarizes = !SPLIT || arguments.launch == 0;
  const long long pieces = SPLIT && (summarizes || HAS_SECOND_PASS) ? arguments.pieces : 1;
  Totals none = {};
  for (long long task = blockIdx.x; task < arguments.bands * pieces; task += gridDim.x) {
    // The second launch goes backwards, to find in the cache what the first read last.
    const long long number = summarizes ? task : arguments.bands * pieces - 1 - task;
    const long long piece = number % pieces, index = number / pieces * ACROSS + across();
    const long long first = (piece * TEAMS + team()) * arguments.span;
    Run* const of_pieces = (Run*)arguments.workspace + index * arguments.pieces;
    Row row(arguments, index, none);

    const Run run = of_teams(
        row, summarizes ? of_span(row, first, arguments.span) : of_share(row, of_pieces, arguments.pieces));
    if (SPLIT && summarizes) {
      if (along() == 0) of_pieces[piece] = run;
      continue;
    }
    const State final = run.exists ? row.apply(row.init(), run.summary) : row.init();
    if (piece == 0 && along() == 0) row.store_final(final);
    second_pass(row, final, first, arguments.span);
  }
}
