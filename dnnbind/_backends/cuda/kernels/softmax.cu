// A softmax whose slices fit a team's registers, so that each value is read once.

// The operands are the input and the output.
template <int KEPT> struct Launch {
  const void* in;
  void* out;
  Axes<KEPT, 2> kept;
  Axes<1, 2> slice;
};

// Left alone, a large block would take so many registers that it ran without another beside it.
template <class T, class Index, class Team, bool LOG, int KEPT>
__global__ void __launch_bounds__(Team::THREADS, Team::THREADS > 256 ? 1024 / Team::THREADS : 0)
    softmax(const Launch<KEPT> launch) {
  using Real = Wide<T>;
  constexpr int ITEMS = Team::ITEMS, WIDTH = Team::WIDTH, SLICES = Team::SLICES;
  const Index first = Index(blockIdx.x) * Team::PER_BLOCK, slot = first + Team::team();
  const bool active = slot < launch.kept.size;
  const auto offsets = launch.kept.locate(active ? slot : first);
  const T* in = static_cast<const T*>(launch.in) + offsets.of[0];
  T* out = static_cast<T*>(launch.out) + offsets.of[1];
  const int chunks = active ? int(launch.slice.size) : 0;

  __shared__ alignas(16) T rows[Team::STAGE_ELEMENTS];
  const int length = int(launch.slice.size) * WIDTH;
  const int staged = length * int(min(int64(Team::PER_BLOCK), launch.kept.size - first));
  if constexpr (Team::IS_STAGED) {
    Team::stage(rows, static_cast<const T*>(launch.in) + first * length, staged);
    in = out = rows + Team::team() * length;
  }
  const Index read_step = Team::IS_STAGED ? WIDTH : Index(launch.slice.strides[0][0]);
  const Index write_step = Team::IS_STAGED ? WIDTH : Index(launch.slice.strides[1][0]);

  // Places past the end hold -inf, which adds nothing. Subtracting the maximum makes NaN of just
  // the slices that must be NaN.
  Chunk<T, WIDTH> items[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
#pragma unroll
    for (T& item : items[i].at) item = convert<T>(lowest<Real>());
    const int at = Team::member() + i * Team::SIZE;
    if (at < chunks) items[i] = read_chunk<WIDTH>(in + at * read_step);
  }

  Real x[ITEMS * WIDTH];
#pragma unroll
  for (int k = 0; k < ITEMS * WIDTH; ++k) x[k] = widen(items[k / WIDTH].at[k % WIDTH]);
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    Real peak = x[slice], total = 0;
#pragma unroll
    for (int k = slice; k < ITEMS * WIDTH; k += SLICES) peak = fmax(peak, x[k]);
    peak = Team::combine(peak, [](Real a, Real b) { return fmax(a, b); });
#pragma unroll
    for (int k = slice; k < ITEMS * WIDTH; k += SLICES) {
      const Real weight = exp(x[k] - peak);
      x[k] = LOG ? x[k] - peak : weight;
      total += weight;
    }
    total = Team::combine(total, [](Real a, Real b) { return a + b; });
    const Real norm = LOG ? log(total) : 1 / total;
#pragma unroll
    for (int k = slice; k < ITEMS * WIDTH; k += SLICES) x[k] = LOG ? x[k] - norm : x[k] * norm;
  }

#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) items[i].at[j] = convert<T>(x[i * WIDTH + j]);
    const int at = Team::member() + i * Team::SIZE;
    if (at < chunks) write_chunk(out + at * write_step, items[i]);
  }
  if constexpr (Team::IS_STAGED) {
    Team::unstage(static_cast<T*>(launch.out) + first * length, rows, staged);
  }
}
