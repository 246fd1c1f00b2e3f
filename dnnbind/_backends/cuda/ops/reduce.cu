// Reductions over any axes of a strided operand. They use no atomics, and are deterministic.

// ---- The reducers. Each is a state with an identity, `none`, and a commutative `merge`.
// T is the input's type, and Out the first result's.

template <class T, class Index, class Out = T> struct Sum {
  using Terms = Summation<T, Out>;
  using Total = typename Terms::Total;
  Total total;
  __device__ static Sum none() { return {0}; }
  __device__ static Sum of(T x, Index) { return {Terms::term(x)}; }
  __device__ static Sum merge(Sum a, Sum b) { return {Terms::add(a.total, b.total)}; }
  // A mean is a sum whose divisor is not 1.
  __device__ void store(void* const* out, const Index* at, int64 divisor) const {
    if constexpr (is_float<Out>) {
      static_cast<Out*>(out[0])[at[0]] = convert<Out>(total / Total(divisor));
    } else {
      static_cast<Out*>(out[0])[at[0]] = divisor == 1 ? total : Out(total / divisor);
    }
  }
};

// Its factors are converted as a sum's terms are.
template <class T, class Index, class Out> struct Product {
  using Terms = Summation<T, Out>;
  using Total = typename Terms::Total;
  Total total;
  __device__ static Product none() { return {Total(1)}; }
  __device__ static Product of(T x, Index) { return {Terms::term(x)}; }
  __device__ static Product merge(Product a, Product b) {
    return {Total(wrapping(a.total) * wrapping(b.total))};
  }
  __device__ void store(void* const* out, const Index* at, int64) const {
    static_cast<Out*>(out[0])[at[0]] = convert<Out>(total);
  }
};

// Chan's update of a mean and of the sum of squared deviations from it. The mean is kept as an
// offset from one of the elements, the pivot, so that a large mean costs the deviations no digits.
template <class T, class Index, class Out> struct Variance {
  using Real = Wide<Out>;
  Real count, pivot, offset, squares;
  __device__ static Variance none() { return {0, 0, 0, 0}; }
  __device__ static Variance of(T x, Index) {
    const Real wide = Real(widen(x));
    return {1, wide, 0, wide - wide};  // NaN for NaN and the infinities
  }
  __device__ static Variance merge(Variance a, Variance b) {
    if (b.count == 0) return a;
    const Real count = a.count + b.count, pivot = a.count == 0 ? b.pivot : a.pivot;
    const Real gap = (b.pivot - pivot) + (b.offset - a.offset);
    const Real step = gap * quick_divide(b.count, count);
    return {count, pivot, a.offset + step, a.squares + b.squares + step * a.count * gap};
  }
  __device__ void store(void* const* out, const Index* at, int64 divisor) const {
    static_cast<Out*>(out[0])[at[0]] = convert<Out>(squares / Real(divisor));
  }
};

// The maximum or the minimum. NaN either beats every number, or loses to every number.
template <class T, class Index, bool LARGEST, bool NAN_WINS> struct Extreme {
  Wide<T> value;
  __device__ static Extreme none() {
    if constexpr (!is_float<T>) {
      return {LARGEST ? lowest<T>() : T(~uint64(lowest<T>()))};
    } else if constexpr (NAN_WINS) {
      return {LARGEST ? lowest<Wide<T>>() : -lowest<Wide<T>>()};
    } else {
      return {__uint_as_float(0x7fffffff)};
    }
  }
  __device__ static Extreme of(T x, Index) { return {widen(x)}; }
  __device__ static Extreme merge(Extreme a, Extreme b) {
    const bool better = LARGEST ? a.value > b.value : a.value < b.value;
    return better || (NAN_WINS ? a.value != a.value : b.value != b.value) ? a : b;
  }
  __device__ void store(void* const* out, const Index* at, int64) const {
    static_cast<T*>(out[0])[at[0]] = convert<T>(value);
  }
};
template <class T, class Index, class Out = T> using Max = Extreme<T, Index, true, true>;
template <class T, class Index, class Out = T> using Min = Extreme<T, Index, false, true>;
template <class T, class Index, class Out = T> using NanMin = Extreme<T, Index, false, false>;

// The first NaN, or else the first maximum. Its position goes to the last result.
template <class T, class Index, bool STORES_VALUE> struct FirstMax {
  Wide<T> value;
  Index index;
  __device__ static FirstMax none() { return {lowest<Wide<T>>(), ~lowest<Index>()}; }
  __device__ static FirstMax of(T x, Index index) { return {widen(x), index}; }
  __device__ static FirstMax merge(FirstMax a, FirstMax b) {
    const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
    const bool tie = a.value == b.value || (a_nan && b_nan);
    return (tie ? a.index < b.index : a_nan || a.value > b.value) ? a : b;
  }
  __device__ void store(void* const* out, const Index* at, int64) const {
    if constexpr (STORES_VALUE) static_cast<T*>(out[0])[at[0]] = convert<T>(value);
    static_cast<int64*>(out[1])[at[1]] = index;
  }
};
template <class T, class Index, class Out> using Argmax = FirstMax<T, Index, false>;
template <class T, class Index, class Out> using MaxArgmax = FirstMax<T, Index, true>;

// For bounds checks: the index that needs the longest axis, where -1 needs the same length as 0.
template <class T, class Index, class Out> struct Farthest {
  T index;
  __device__ static Farthest none() { return {0}; }
  __device__ static Farthest of(T x, Index) { return {x}; }
  __device__ T distance() const { return index < T(1) && index != 0 ? T(~index) : index; }
  __device__ static Farthest merge(Farthest a, Farthest b) {
    return a.distance() > b.distance() ? a : b;
  }
  __device__ void store(void* const* out, const Index* at, int64) const {
    static_cast<T*>(out[0])[at[0]] = index;
  }
};

// A softmax's maximum, and its sum of exp(x - maximum): stored as the reciprocal or the logarithm.
template <class T, class Index, bool LOG> struct SoftmaxTotal {
  using Real = Wide<T>;
  Real peak, rest;  // the sum less the maximum's 1, which would swamp small terms
  __device__ static SoftmaxTotal none() { return {lowest<Real>(), -1}; }
  __device__ static SoftmaxTotal of(T x, Index) {
    const Real wide = widen(x);
    return {wide, wide < -lowest<Real>() ? Real(0) : wide - wide};  // NaN for NaN and +inf
  }
  __device__ static SoftmaxTotal merge(SoftmaxTotal a, SoftmaxTotal b) {
    const SoftmaxTotal high = a.peak > b.peak ? a : b, low = a.peak > b.peak ? b : a;
    const Real weight = exp(fmax(low.peak - high.peak, lowest<Real>()));  // 0 for two -inf
    return {high.peak, high.rest + weight * (1 + low.rest)};
  }
  __device__ void store(void* const* out, const Index* at, int64) const {
    static_cast<Real*>(out[0])[at[0]] = peak;
    static_cast<Real*>(out[1])[at[1]] = LOG ? log1p(rest) : 1 / (1 + rest);
  }
};

// ---- The kernel.

// If there are too few slices to fill the GPU, each is split among `parts` blocks, which write
// their partial states to out[0]. A second launch reduces those states.
template <int KEPT, int REDUCED> struct Launch {
  const void* in;
  void* out[2];
  int64 divisor;
  int64 parts;
  int64 across[2];  // the outputs' strides between the slices of a chunk
  Axes<KEPT, 3> kept;  // of the input and the outputs
  Axes<REDUCED, 1> reduced;
};

template <class State, class In, class Index, class Group, bool PARTIAL, int KEPT, int REDUCED>
__global__ void __launch_bounds__(Group::THREADS) reduce(const Launch<KEPT, REDUCED> launch) {
  constexpr int WIDTH = Group::WIDTH, SLICES = Group::SLICES;
  const Index parts = PARTIAL ? Index(launch.parts) : 1, part = Index(blockIdx.x) % parts;
  const Index first = Index(blockIdx.x) / parts * Group::PER_BLOCK, slot = first + Group::group();
  const bool active = slot < launch.kept.size;
  const auto offsets = launch.kept.locate(active ? slot : first);
  const Index chunks = Index(launch.reduced.size);
  const In* in = static_cast<const In*>(launch.in) + offsets.of[0];
  wait_for_prior_grid();
  if constexpr (Group::IS_STAGED) {
    __shared__ alignas(16) In rows[Group::STAGE_ELEMENTS];
    const int length = chunks * WIDTH;
    const int count = min(int64(Group::PER_BLOCK), launch.kept.size - first);
    Group::stage(rows, static_cast<const In*>(launch.in) + first * length, count * length);
    in = rows + Group::group() * length;
  }

  State states[SLICES];
#pragma unroll
  for (State& state : states) state = State::none();
  const Index step = parts * Group::SIZE;
  for (Index at = part * Group::SIZE + Group::member(); active && at < chunks;
       at += step * Group::ITEMS) {
    Chunk<In, WIDTH> items[Group::ITEMS];
#pragma unroll
    for (int i = 0; i < Group::ITEMS; ++i) {
      if (at + i * step >= chunks) continue;
      items[i] = read_chunk<WIDTH>(in + launch.reduced.locate(at + i * step).of[0]);
    }
#pragma unroll
    for (int i = 0; i < Group::ITEMS; ++i) {
      if (at + i * step >= chunks) break;
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) {
        State& state = states[j % SLICES];
        if constexpr (is_same<In, State>) {
          state = State::merge(state, items[i].at[j]);
        } else {
          const Index index = (at + i * step) * (WIDTH / SLICES) + j / SLICES;
          state = State::merge(state, State::of(items[i].at[j], index));
        }
      }
    }
  }

#pragma unroll
  for (int j = 0; j < SLICES; ++j) {
    const State state =
        Group::combine(states[j], [](State a, State b) { return State::merge(a, b); });
    if (!active || Group::member() != 0) continue;
    if constexpr (PARTIAL) {
      static_cast<State*>(launch.out[0])[(slot * SLICES + j) * parts + part] = state;
    } else {
      const Index at[] = {offsets.of[1] + j * Index(launch.across[0]),
                          offsets.of[2] + j * Index(launch.across[1])};
      state.store(launch.out, at, launch.divisor);
    }
  }
}
