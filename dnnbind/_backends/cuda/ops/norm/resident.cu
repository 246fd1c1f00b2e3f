// Norms and gradients whose slices fit a thread group's registers, so that each value is read
// once. The functors come from codegen.py, and ignore the operands that a problem lacks.

// A thread's chunks, as far as the slice has them. `chunks` counts those of the slice.
#define EACH_ITEM(i) UNROLL(i, Group::ITEMS) if (Group::member() + i * Group::SIZE < chunks)

template <int KEPT, int SLICED, int OPERANDS, int POINTERS> struct Launch {
  void* data[POINTERS];
  double eps;
  int64 chunk_strides[OPERANDS];  // between the elements of a chunk
  Axes<KEPT, OPERANDS> kept;
  Axes<SLICED, OPERANDS> sliced;
};

// Turns a thread's values into deviations from their slices' centers, which it returns. Every
// SLICES-th value of a chunk is in one slice, and the values past the end are 0.
template <bool CENTERED, class Group, class Real>
__device__ Sums<Real, Group::SLICES> center(Real (&x)[Group::ITEMS][Group::WIDTH], Real share) {
  Sums<Real, Group::SLICES> centers = {};
  if constexpr (CENTERED) {
    UNROLL(i, Group::ITEMS) UNROLL(j, Group::WIDTH) centers.at[j % Group::SLICES] += x[i][j];
    centers = centers.template over<Group>();
    UNROLL(s, Group::SLICES) centers.at[s] = as_center(centers.at[s] * share);
    UNROLL(i, Group::ITEMS) UNROLL(j, Group::WIDTH) x[i][j] -= centers.at[j % Group::SLICES];
  }
  return centers;
}

// A thread's share of one slice, or with ACROSS of several, and their statistics.
template <bool CENTERED, class T, class Index, class Group, int KEPT, int SLICED, int OPERANDS>
struct Slices {
  using Real = Wide<T>;
  static constexpr int ITEMS = Group::ITEMS, WIDTH = Group::WIDTH, SLICES = Group::SLICES;

  const Launch<KEPT, SLICED, OPERANDS, OPERANDS>& launch;
  Offsets<Index, OPERANDS> start;
  int chunks;  // 0 for a group that has no slice
  Real share;
  Real x[ITEMS][WIDTH];  // as deviations
  Sums<Real, SLICES> centers;
  Statistics<CENTERED, Real> statistics[SLICES];

  __device__ Slices(const Launch<KEPT, SLICED, OPERANDS, OPERANDS>& launch) : launch(launch) {
    const Index first = Index(blockIdx.x) * Group::PER_BLOCK, slot = first + Group::group();
    start = launch.kept.locate(slot < launch.kept.size ? slot : first);
    chunks = slot < launch.kept.size ? int(launch.sliced.size) : 0;
    share = 1 / Real(int(launch.sliced.size) * (WIDTH / SLICES));
  }
  __device__ static int position(int i) { return Group::member() + i * Group::SIZE; }
  __device__ Index offset(int k, int i) const {
    return start.of[k] + launch.sliced.locate(Index(position(i))).of[k];
  }
  __device__ T* address(int k, int i) const {
    return static_cast<T*>(launch.data[k]) + offset(k, i);
  }
  __device__ void read(int k, Chunk<T, WIDTH> (&items)[ITEMS]) const {
    UNROLL(i, ITEMS) items[i] = {};
    EACH_ITEM(i) items[i] = read_chunk<WIDTH>(address(k, i));
  }
  template <class In> __device__ auto parameter(int k, Index at) const {
    return load<In, WIDTH>(launch.data[k], at, Index(launch.chunk_strides[k]), Index(WIDTH));
  }
  // Writes a slice's own result.
  template <class Out> __device__ void store(int k, int s, Real value) const {
    const Index at = start.of[k] + s * Index(launch.chunk_strides[k]);
    if (chunks && Group::member() == 0) PerChannel<Out>::write(launch.data[k], at, value);
  }

  __device__ void measure(const Chunk<T, WIDTH> (&items)[ITEMS]) {
    UNROLL(i, ITEMS) UNROLL(j, WIDTH) x[i][j] = widen(items[i].at[j]);
    centers = center<CENTERED, Group>(x, share);
    Sums<Real, (1 + CENTERED) * SLICES> sums = {};  // of the squares, then of the deviations
    EACH_ITEM(i) UNROLL(j, WIDTH) {
      sums.at[j % SLICES] += x[i][j] * x[i][j];
      if constexpr (CENTERED) sums.at[SLICES + j % SLICES] += x[i][j];
    }
    sums = sums.template over<Group>();
    UNROLL(s, SLICES)
      statistics[s] = {sums.at[CENTERED * SLICES + s], sums.at[s], share, launch.eps};
  }
  __device__ Real normalized(int i, int j) const {
    return statistics[j % SLICES].normalized(x[i][j]);
  }
  // Reads the scale and the bias from operands 1 and 2, and writes operand 3.
  template <class Epilogue, class Scale, class Bias> __device__ void write_normalized() const {
    EACH_ITEM(i) {
      const auto scale = parameter<Scale>(1, offset(1, i));
      const auto bias = parameter<Bias>(2, offset(2, i));
      Chunk<T, WIDTH> y;
      UNROLL(j, WIDTH) {
        y.at[j] = convert<T>(
            Epilogue::apply(nullptr, normalized(i, j), widen(scale.at[j]), widen(bias.at[j])));
      }
      write_chunk(address(3, i), y);
    }
  }
};

// Without the second bound, a large block would take so many registers that only one fitted an SM.
#define BOUNDS __launch_bounds__(Group::THREADS, Group::THREADS > 256 ? 1024 / Group::THREADS : 0)

// The operands are x, the scale, the bias, y, and the means and the variances, whose type
// `Statistic` may be void. `Epilogue` takes the normalized value, the scale and the bias.
template <class Epilogue, bool CENTERED, class Statistic, class T, class Scale, class Bias,
          class Index, class Group, int KEPT, int SLICED>
__global__ void BOUNDS norm(const Launch<KEPT, SLICED, 6, 6> launch) {
  Slices<CENTERED, T, Index, Group, KEPT, SLICED, 6> own(launch);
  const int chunks = own.chunks;
  Chunk<T, Group::WIDTH> items[Group::ITEMS];
  wait_for_prior_grid();
  own.read(0, items);
  own.measure(items);
  UNROLL(s, Group::SLICES) {
    own.template store<Statistic>(4, s, own.centers.at[s] + own.statistics[s].excess);
    own.template store<Statistic>(5, s, own.statistics[s].variance);
  }
  own.template write_normalized<Epilogue, Scale, Bias>();
}

// The same of x plus a residual, rounded to T. The operands are x, the scale, the bias, y, the
// residual and that sum, which is written only with TOTAL.
template <class Epilogue, bool CENTERED, bool TOTAL, class Residual, class T, class Scale,
          class Bias, class Index, class Group, int KEPT, int SLICED>
__global__ void BOUNDS add_norm(const Launch<KEPT, SLICED, 6, 6> launch) {
  Slices<CENTERED, T, Index, Group, KEPT, SLICED, 6> own(launch);
  const int chunks = own.chunks;
  Chunk<T, Group::WIDTH> items[Group::ITEMS], residuals[Group::ITEMS] = {};
  wait_for_prior_grid();
  own.read(0, items);
  EACH_ITEM(i) residuals[i] = own.template parameter<Residual>(4, own.offset(4, i));
  UNROLL(i, Group::ITEMS) UNROLL(j, Group::WIDTH) {
    items[i].at[j] = convert<T>(widen(items[i].at[j]) + widen(residuals[i].at[j]));
  }
  if constexpr (TOTAL) EACH_ITEM(i) write_chunk(own.address(5, i), items[i]);
  own.measure(items);
  own.template write_normalized<Epilogue, Scale, Bias>();
}

// The operands are dy, x, the scale, the bias, dx, dscale and dbias; a missing result is void.
// `Gradient` takes dy, the normalized value, the scale and the bias, and goes back through the
// activation. `Scaled` takes a value and the scale.
template <class Gradient, class Scaled, class Dscale, class Dbias, class T, class Scale, class Bias,
          class Index, class Group, int KEPT, int SLICED>
__global__ void BOUNDS batch_norm_gradient(const Launch<KEPT, SLICED, 7, 7> launch) {
  using Real = Wide<T>;
  constexpr int ITEMS = Group::ITEMS, WIDTH = Group::WIDTH, SLICES = Group::SLICES;
  Slices<true, T, Index, Group, KEPT, SLICED, 7> own(launch);
  const int chunks = own.chunks;
  Chunk<T, WIDTH> dy[ITEMS], items[ITEMS];
  wait_for_prior_grid();
  own.read(1, items), own.read(0, dy);
  const auto scale = own.template parameter<Scale>(2, own.start.of[2]);
  const auto bias = own.template parameter<Bias>(3, own.start.of[3]);
  own.measure(items);

  Real g[ITEMS][WIDTH];
  Sums<Real, 2 * SLICES> sums = {};  // of g * normalized x, then of g
  EACH_ITEM(i) UNROLL(j, WIDTH) {
    const Real value = own.normalized(i, j);
    g[i][j] =
        Gradient::apply(nullptr, widen(dy[i].at[j]), value, widen(scale.at[j]), widen(bias.at[j]));
    sums.at[j % SLICES] += g[i][j] * value, sums.at[SLICES + j % SLICES] += g[i][j];
  }
  sums = sums.template over<Group>();
  UNROLL(s, SLICES) {
    own.template store<Dscale>(5, s, sums.at[s]);
    own.template store<Dbias>(6, s, sums.at[SLICES + s]);
  }
  EACH_ITEM(i) {
    Chunk<T, WIDTH> dx;
    UNROLL(j, WIDTH) {
      const int s = j % SLICES;
      const Real removed = (sums.at[SLICES + s] + own.normalized(i, j) * sums.at[s]) * own.share;
      const Real gain = Scaled::apply(nullptr, own.statistics[s].rstd, widen(scale.at[j]));
      dx.at[j] = convert<T>((g[i][j] - removed) * gain);
    }
    write_chunk(own.address(4, i), dx);
  }
}

// The operands are dy, x, the scale and dx. `Scaled` takes dy and the scale.
//
// With PARAMETERS a block walks many slices, and then writes its share of dbias and dscale to the
// last pointer: a row of pairs, in the order of `sliced`.
template <class Scaled, bool CENTERED, bool PARAMETERS, class T, class Scale, class Index,
          class Group, int KEPT, int SLICED>
__global__ void __launch_bounds__(Group::THREADS, Group::THREADS < 512 ? 512 / Group::THREADS : 1)
    layer_norm_gradient(const Launch<KEPT, SLICED, 4, 5> launch) {
  using Real = Wide<T>;
  constexpr int ITEMS = Group::ITEMS, WIDTH = Group::WIDTH, SLICES = Group::SLICES;
  constexpr int COLUMNS = WIDTH / SLICES;  // the parameters that a chunk has
  constexpr bool HAS_ROOM = ITEMS * WIDTH * sizeof(Real) <= 64;  // for the next slice as well
  const Real share = 1 / Real(int(launch.sliced.size) * COLUMNS);
  const auto position = [](int i) { return Group::member() + i * Group::SIZE; };
  const auto offset = [&](int k, Index slot, int i) {
    return launch.kept.locate(slot).of[k] + launch.sliced.locate(Index(position(i))).of[k];
  };
  const auto chunks_of = [&](Index slot) {
    return slot < launch.kept.size ? int(launch.sliced.size) : 0;
  };

  Chunk<T, WIDTH> next[2][ITEMS];
  const auto prefetch = [&](Index slot) {
    const int chunks = chunks_of(slot);
    UNROLL(k, 2) {
      const T* input = static_cast<const T*>(launch.data[k]);
      UNROLL(i, ITEMS) next[k][i] = {};
      EACH_ITEM(i) next[k][i] = read_chunk<WIDTH>(input + offset(k, slot, i));
    }
  };

  const auto read_scale = [&](int i) {
    const Index at = launch.sliced.locate(Index(position(i))).of[2];
    return load<Scale, WIDTH>(launch.data[2], at, Index(launch.chunk_strides[2]), Index(WIDTH));
  };
  constexpr bool KEEPS_SCALES = ITEMS * WIDTH * sizeof(Real) <= 32;
  Chunk<typename Scale::Element, WIDTH> scales[ITEMS] = {};
  wait_for_prior_grid();
  if (const int chunks = int(launch.sliced.size); KEEPS_SCALES)
    EACH_ITEM(i) scales[i] = read_scale(i);

  Sums<Real, COLUMNS> dbias[ITEMS] = {}, dscale[ITEMS] = {};
  const Index step = Index(gridDim.x) * Group::PER_BLOCK;
  Index first = Index(blockIdx.x) * Group::PER_BLOCK;
  prefetch(first + Group::group());
  do {
    const Index slot = first + Group::group();
    const int chunks = chunks_of(slot);
    Chunk<T, WIDTH> dy[ITEMS];
    Real x[ITEMS][WIDTH];
    UNROLL(i, ITEMS) {
      dy[i] = next[0][i];
      UNROLL(j, WIDTH) x[i][j] = widen(next[1][i].at[j]);
    }
    if (PARAMETERS && HAS_ROOM) prefetch(slot + step);
    center<CENTERED, Group>(x, share);

    const auto scaled = [&](int i) {
      const auto scale = KEEPS_SCALES ? scales[i] : read_scale(i);
      Chunk<Real, WIDTH> g;
      UNROLL(j, WIDTH) g.at[j] = Scaled::apply(nullptr, widen(dy[i].at[j]), widen(scale.at[j]));
      return g;
    };
    constexpr int SQUARES = 0, PRODUCTS = SLICES;
    constexpr int DEVIATIONS = CENTERED * 2 * SLICES, GRADIENTS = CENTERED * 3 * SLICES;
    Sums<Real, (CENTERED ? 4 : 2) * SLICES> sums = {};
    EACH_ITEM(i) {
      const auto g = scaled(i);
      UNROLL(j, WIDTH) {
        Real* own = sums.at + j % SLICES;
        own[SQUARES] += x[i][j] * x[i][j], own[PRODUCTS] += g.at[j] * x[i][j];
        if (CENTERED) own[DEVIATIONS] += x[i][j], own[GRADIENTS] += g.at[j];
      }
    }
    sums = sums.template over<Group>();

    Statistics<CENTERED, Real> statistics[SLICES];
    Real mean[SLICES], projection[SLICES];
    UNROLL(s, SLICES) {
      const Real* own = sums.at + s;
      statistics[s] = {own[DEVIATIONS], own[SQUARES], share, launch.eps};
      mean[s] = CENTERED ? own[GRADIENTS] * share : 0;
      projection[s] = statistics[s].projection(own[GRADIENTS], own[PRODUCTS]) * share;
    }
    EACH_ITEM(i) {
      const auto g = scaled(i);
      Chunk<T, WIDTH> dx;
      UNROLL(j, WIDTH) {
        const int s = j % SLICES;
        const Real value = statistics[s].normalized(x[i][j]), given = widen(dy[i].at[j]);
        dx.at[j] = convert<T>((g.at[j] - mean[s] - value * projection[s]) * statistics[s].rstd);
        dbias[i].at[j / SLICES] += given, dscale[i].at[j / SLICES] += given * value;
      }
      write_chunk(static_cast<T*>(launch.data[3]) + offset(3, slot, i), dx);
    }
    if (PARAMETERS && !HAS_ROOM) prefetch(slot + step);
    first += step;
  } while (PARAMETERS && first < launch.kept.size);

  if constexpr (PARAMETERS) {
    // The threads that are the same member of their groups.
    using Peers = ThreadGroups<Group::SPACING == 1 ? ACROSS : ALONG, Group::THREADS,
                               Group::PER_BLOCK, 1, 1>;
    const int chunks = int(launch.sliced.size);
    auto* row = static_cast<Chunk<Real, 2>*>(launch.data[4]) + blockIdx.x * chunks * COLUMNS;
    UNROLL(i, ITEMS) {
      const auto biases = CENTERED ? dbias[i].template over<Peers>() : Sums<Real, COLUMNS>();
      const auto factors = dscale[i].template over<Peers>();
      if (Group::group() != 0 || position(i) >= chunks) continue;
      UNROLL(j, COLUMNS) row[position(i) * COLUMNS + j] = {biases.at[j], factors.at[j]};
    }
  }
}
