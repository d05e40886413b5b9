// A thread for each row, which takes its steps in order.

extern "C" __global__ void __launch_bounds__(THREADS) scalarscan_kernel(const Arguments arguments) {
  Totals totals = {};
  for (long long band = blockIdx.x; band < arguments.bands; band += gridDim.x) {
    Row row(arguments, band * ACROSS + across(), totals);
    State state = row.init();
    Held next(row, 0);
    for (long long step = 0; step < arguments.span; step += TEAM_STEPS) {
      const Held current = next;
      next = Held(row, step + TEAM_STEPS);
      with_elements(current, [&](const Held& held) {
#pragma unroll
        for (int load = 0; load < LOADS; ++load) {
          Prepared prepared[ITEMS];
          prepare(row, held, load, prepared);
          state = take_steps(row, state, prepared, step + offset_in(load), held.count(load));
        }
      });
    }
    row.store_final(state);
    second_pass(row, state, 0, arguments.span);
  }
  totals.store(arguments, blockIdx.x);
}
