// What the norms' kernels share. They sum deviations from a *center*, which is any value near the
// mean, so that the mean neither cancels in the variance nor is rounded before it is subtracted.

// An infinite center would turn an infinite mean into NaN.
template <class Real> __device__ Real as_center(Real mean) { return mean - mean == 0 ? mean : 0; }

// Several sums that a thread group all-reduces at once.
template <class Real, int COUNT> struct Sums {
  Real at[COUNT];

  __device__ static Sums add(Sums a, Sums b) {
    UNROLL(i, COUNT) a.at[i] += b.at[i];
    return a;
  }
  template <class Group> __device__ Sums over() const {
    return Group::combine(*this, [](Sums a, Sums b) { return add(a, b); });
  }
};

// A slice's statistics, from its sums of deviations and of their squares. `share` is 1 / length.
template <bool CENTERED, class Real> struct Statistics {
  Real excess;  // of the mean over the center
  Real variance, rstd;

  Statistics() = default;
  __device__ Statistics(Real deviations, Real squares, Real share, double eps) {
    excess = CENTERED ? deviations * share : 0;
    variance = squares * share - excess * excess;
    variance = variance < 0 ? 0 : variance;
    rstd = rsqrt(variance + Real(eps));
  }
  __device__ Real normalized(Real deviation) const {
    return (CENTERED ? deviation - excess : deviation) * rstd;
  }
  // The sum of g * normalized x, from those of g and of g * deviation.
  __device__ Real projection(Real gradients, Real products) const {
    return (CENTERED ? products - excess * gradients : products) * rstd;
  }
};

// A vector with a value for each channel, or for none if `T` is void.
template <class T> struct PerChannel {
  template <class Real>
  __device__ static Real read(const void* data, int64 at, Real otherwise) {
    if constexpr (is_same<T, void>) return otherwise;
    else return widen(static_cast<const T*>(data)[at]);
  }
  template <class Real> __device__ static void write(void* data, int64 at, Real value) {
    if constexpr (!is_same<T, void>) static_cast<T*>(data)[at] = convert<T>(value);
  }
};

// How a block is laid over a matrix: `lanes` columns, each shared among `members` threads. With
// ACROSS, adjacent threads take adjacent columns. The block's last threads may be idle.
template <bool ACROSS> struct Tile {
  int64 lanes, members;

  __device__ int lane() const {
    return ACROSS ? threadIdx.x % int(lanes) : threadIdx.x / int(members);
  }
  __device__ int member() const {
    return ACROSS ? threadIdx.x / int(lanes) : threadIdx.x % int(members);
  }
  __device__ bool has_thread() const { return threadIdx.x < int(lanes) * int(members); }

  // Merges each column's states into member 0's, as a tree. The whole block must call it.
  template <class State, int COUNT, class Merge>
  __device__ void reduce(State (&states)[COUNT], Merge merge) const {
    // In units of 16 bytes at most, so that adjacent threads use adjacent banks.
    using Unit = Chunk<uint32, sizeof(State) < 16 ? sizeof(State) / 4 : 4>;
    constexpr int UNITS = sizeof(states) / sizeof(Unit);
    __shared__ Unit table[UNITS][THREADS];
    Unit units[UNITS];
    const int own = has_thread() ? member() : THREADS, spacing = ACROSS ? int(lanes) : 1;
    for (int left = int(members); left > 1;) {
      const int half = (left + 1) / 2;
      if (half <= own && own < left) {
        memcpy(units, states, sizeof(states));
        UNROLL(i, UNITS) table[i][threadIdx.x] = units[i];
      }
      __syncthreads();
      if (own + half < left) {
        State others[COUNT];
        UNROLL(i, UNITS) units[i] = table[i][threadIdx.x + half * spacing];
        memcpy(others, units, sizeof(states));
        UNROLL(i, COUNT) states[i] = merge(states[i], others[i]);
      }
      left = half;
    }
  }
};
