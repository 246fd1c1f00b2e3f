// Uniform and normal numbers, for any strides. `RandomProblem` defines them.

template <int RANK> struct Launch {
  void* out;
  const uint64* seed_array;
  uint64 seed_value;
  int64 has_seed_array;
  int64 series, dropped_bits;
  Axes<RANK, 2> axes;  // of the row-major positions and the result
};

template <class Real> __device__ Real fraction(uint64 number) {
  if constexpr (is_same<Real, double>) {
    return double(number >> 11) * 0x1p-53;
  } else {
    return float(uint32(number >> 40)) * 0x1p-24f;
  }
}

// A thread takes the two elements that share a call of the generator.
template <class T, class Index, int RANK, bool NORMAL>
__global__ void draw(const Launch<RANK> launch) {
  using Real = Wide<T>;
  wait_for_prior_grid();
  const int64 pair = global_thread();
  if (2 * pair >= launch.axes.size) return;
  const uint64 seed = launch.has_seed_array ? *launch.seed_array : launch.seed_value;
  const Draws draws = philox(seed, pair, uint32(launch.series));

  Real values[2] = {fraction<Real>(draws.half(0)), fraction<Real>(draws.half(1))};
  if constexpr (NORMAL) {
    const Real radius = sqrt(-2 * log(Real(draws.half(0) | 1) * Real(0x1p-64)));
    const Real half_turns = 2 * values[1];
    values[0] = radius * cospi(half_turns);
    values[1] = radius * sinpi(half_turns);
  } else if constexpr (sizeof(T) == 2) {
    const uint32 kept = ~0u << launch.dropped_bits;  // so that nothing is rounded up to 1
    UNROLL(j, 2) values[j] = __uint_as_float(__float_as_uint(values[j]) & kept);
  }

  UNROLL(j, 2) {
    if (2 * pair + j >= launch.axes.size) break;
    const Index offset = launch.axes.locate(Index(2 * pair + j)).of[1];
    static_cast<T*>(launch.out)[offset] = convert<T>(values[j]);
  }
}
