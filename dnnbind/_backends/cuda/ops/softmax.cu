// A softmax, or its gradient, whose slices fit a thread group's registers: each value is read once.

// ---- The operations. `apply` gets a thread's values of each input, of which every SLICES-th is in
// the slice, and leaves the results in the first input's. Slices are padded with `identity`.

#define IN_SLICE(k) _Pragma("unroll") for (int k = slice; k < COUNT; k += Group::SLICES)

// Subtracting the maximum yields NaN in exactly the slices whose result must be NaN.
template <bool LOG> struct Forward {
  static constexpr int INPUTS = 1;
  template <class Real> __device__ static Real identity() { return lowest<Real>(); }

  template <class Group, class Real, int COUNT>
  __device__ static void apply(Real (&values)[INPUTS][COUNT], int slice) {
    auto& x = values[0];
    Real peak = x[slice], total = 0, ties = 0;
    IN_SLICE(k) peak = fmax(peak, x[k]);
    peak = Group::combine(peak, [](Real a, Real b) { return fmax(a, b); });
    IN_SLICE(k) {
      const Real weight = exp(x[k] - peak);
      x[k] = LOG ? x[k] - peak : weight;
      // For the logarithm, a maximum's weight of 1 stays out of the sum, where it swamps the rest.
      const bool is_peak = LOG && x[k] == 0;
      total += is_peak ? 0 : weight, ties += is_peak;
    }
    total = Group::combine(total, [](Real a, Real b) { return a + b; });
    if constexpr (LOG) ties = Group::combine(ties, [](Real a, Real b) { return a + b; });
    const Real norm = LOG ? log1p(total + (ties - 1)) : 1 / total;
    IN_SLICE(k) x[k] = LOG ? x[k] - norm : x[k] * norm;
  }
};

template <bool LOG> struct Backward {
  static constexpr int INPUTS = 2;
  template <class Real> __device__ static Real identity() { return 0; }

  template <class Group, class Real, int COUNT>
  __device__ static void apply(Real (&values)[INPUTS][COUNT], int slice) {
    auto &dy = values[0], &y = values[1];
    Real total = 0;
    IN_SLICE(k) total += LOG ? dy[k] : dy[k] * y[k];
    total = Group::combine(total, [](Real a, Real b) { return a + b; });
    IN_SLICE(k) dy[k] = LOG ? dy[k] - exp(y[k]) * total : y[k] * (dy[k] - total);
  }
};

// ---- The kernel.

// The operands are the inputs, then the output.
template <int KEPT, int OPERANDS> struct Launch {
  void* data[OPERANDS];
  Axes<KEPT, OPERANDS> kept;
  Axes<1, OPERANDS> slice;
};

// Without the second bound, a large block would take so many registers that only one fitted an SM.
template <class Op, class T, class Index, class Group, int KEPT>
__global__ void __launch_bounds__(Group::THREADS, Group::THREADS > 256 ? 1024 / Group::THREADS : 0)
    softmax(const Launch<KEPT, Op::INPUTS + 1> launch) {
  wait_for_prior_grid();
  using Real = Wide<T>;
  constexpr int INPUTS = Op::INPUTS, ITEMS = Group::ITEMS, WIDTH = Group::WIDTH;
  const Index first = Index(blockIdx.x) * Group::PER_BLOCK, slot = first + Group::group();
  const bool active = slot < launch.kept.size;
  const auto offsets = launch.kept.locate(active ? slot : first);
  const int chunks = active ? int(launch.slice.size) : 0;

  // A staged output takes the place of the first input.
  __shared__ alignas(16) T rows[INPUTS][Group::STAGE_ELEMENTS];
  const int length = int(launch.slice.size) * WIDTH;
  const int staged = length * int(min(int64(Group::PER_BLOCK), launch.kept.size - first));
  const auto memory = [&](int k) { return static_cast<T*>(launch.data[k]); };
  const auto address = [&](int k, int at) {
    if (Group::IS_STAGED) return rows[k % INPUTS] + Group::group() * length + at * WIDTH;
    return memory(k) + offsets.of[k] + at * Index(launch.slice.strides[k][0]);
  };
  if constexpr (Group::IS_STAGED) {
    UNROLL(k, INPUTS) Group::stage(rows[k], memory(k) + first * length, staged);
  }

  Chunk<T, WIDTH> items[INPUTS][ITEMS];
  UNROLL(k, INPUTS) UNROLL(i, ITEMS) {
    UNROLL(j, WIDTH) items[k][i].at[j] = convert<T>(Op::template identity<Real>());
    const int at = Group::member() + i * Group::SIZE;
    if (at < chunks) items[k][i] = read_chunk<WIDTH>(address(k, at));
  }

  Real values[INPUTS][ITEMS * WIDTH];
  UNROLL(k, INPUTS) UNROLL(i, ITEMS) UNROLL(j, WIDTH) {
    values[k][i * WIDTH + j] = widen(items[k][i].at[j]);
  }
  UNROLL(slice, Group::SLICES) Op::template apply<Group>(values, slice);

  UNROLL(i, ITEMS) {
    Chunk<T, WIDTH> results;
    UNROLL(j, WIDTH) results.at[j] = convert<T>(values[0][i * WIDTH + j]);
    const int at = Group::member() + i * Group::SIZE;
    if (at < chunks) write_chunk(address(INPUTS, at), results);
  }
  if constexpr (Group::IS_STAGED) Group::unstage(memory(INPUTS) + first * length, rows[0], staged);
}
