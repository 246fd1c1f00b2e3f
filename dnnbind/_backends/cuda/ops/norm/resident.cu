// A norm, or a layer norm's gradient, whose slices fit a thread group's registers: each value is
// read once. The functors come from codegen.py, and ignore the operands that a problem lacks.

#define EACH_ITEM(i) UNROLL(i, Group::ITEMS) if (position(i) < chunks)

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

// The operands are x, the scale, the bias, y, and with STORES the means and the variances.
// `Epilogue` takes the normalized value, the scale and the bias.
template <class Epilogue, bool CENTERED, bool STORES, class T, class Scale, class Bias, class Index,
          class Group, int KEPT, int SLICED>
__global__ void __launch_bounds__(Group::THREADS, Group::THREADS > 256 ? 1024 / Group::THREADS : 0)
    norm(const Launch<KEPT, SLICED, 6, 6> launch) {
  using Real = Wide<T>;
  constexpr int ITEMS = Group::ITEMS, WIDTH = Group::WIDTH, SLICES = Group::SLICES;
  const Index first = Index(blockIdx.x) * Group::PER_BLOCK, slot = first + Group::group();
  const bool active = slot < launch.kept.size;
  const auto slice = launch.kept.locate(active ? slot : first);
  const int chunks = active ? int(launch.sliced.size) : 0;
  const Real share = 1 / Real(int(launch.sliced.size) * (WIDTH / SLICES));
  const auto position = [](int i) { return Group::member() + i * Group::SIZE; };
  const auto offset = [&](int k, int i) {
    return slice.of[k] + launch.sliced.locate(Index(position(i))).of[k];
  };

  Chunk<T, WIDTH> items[ITEMS] = {};
  EACH_ITEM(i) items[i] = read_chunk<WIDTH>(static_cast<const T*>(launch.data[0]) + offset(0, i));
  Real x[ITEMS][WIDTH];
  UNROLL(i, ITEMS) UNROLL(j, WIDTH) x[i][j] = widen(items[i].at[j]);
  const auto centers = center<CENTERED, Group>(x, share);

  Sums<Real, (1 + CENTERED) * SLICES> sums = {};  // of the squares, then of the deviations
  EACH_ITEM(i) UNROLL(j, WIDTH) {
    sums.at[j % SLICES] += x[i][j] * x[i][j];
    if constexpr (CENTERED) sums.at[SLICES + j % SLICES] += x[i][j];
  }
  sums = sums.template over<Group>();
  Statistics<CENTERED, Real> statistics[SLICES];
  UNROLL(s, SLICES) {
    statistics[s] = {sums.at[CENTERED * SLICES + s], sums.at[s], share, launch.eps};
    if (STORES && active && Group::member() == 0) {
      const Real results[] = {centers.at[s] + statistics[s].excess, statistics[s].variance};
      UNROLL(k, 2) {
        const Index at = slice.of[4 + k] + s * Index(launch.chunk_strides[4 + k]);
        static_cast<Real*>(launch.data[4 + k])[at] = results[k];
      }
    }
  }

  EACH_ITEM(i) {
    const auto stride = [&](int k) { return Index(launch.chunk_strides[k]); };
    const auto scale = load<Scale, WIDTH>(launch.data[1], offset(1, i), stride(1), Index(WIDTH));
    const auto bias = load<Bias, WIDTH>(launch.data[2], offset(2, i), stride(2), Index(WIDTH));
    Chunk<T, WIDTH> y;
    UNROLL(j, WIDTH) {
      const Real value = statistics[j % SLICES].normalized(x[i][j]);
      y.at[j] = convert<T>(Epilogue::apply(nullptr, value, widen(scale.at[j]), widen(bias.at[j])));
    }
    write_chunk(static_cast<T*>(launch.data[3]) + offset(3, i), y);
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
    if (PARAMETERS) prefetch(slot + step);
    center<CENTERED, Group>(x, share);

    const auto scaled = [&](int i) {
      const Index at = launch.sliced.locate(Index(position(i))).of[2];
      const Index stride = Index(launch.chunk_strides[2]);
      const auto scale = load<Scale, WIDTH>(launch.data[2], at, stride, Index(WIDTH));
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
      const auto scales = dscale[i].template over<Peers>();
      if (Group::group() != 0 || position(i) >= chunks) continue;
      UNROLL(j, COLUMNS) row[position(i) * COLUMNS + j] = {biases.at[j], scales.at[j]};
    }
  }
}
