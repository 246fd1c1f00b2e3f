// Nearest, linear and cubic interpolation, for any strides.

// `axes` gives the offsets in x and the result along images and channels, and then the output's
// plane, first row and first column.
template <Filter DEPTH, Filter HEIGHT, Filter BREADTH, class Channels, int RANK> struct Launch {
  const void* x;
  void* result;
  int64 rows;  // that a thread walks
  Sampling<DEPTH> planes;
  Sampling<HEIGHT> lines;
  Sampling<BREADTH> columns;
  Channels channels;
  Axes<RANK, 5> axes;
};

template <class Real, class Index, Filter FILTER> struct Taps {
  static constexpr int COUNT = Sampling<FILTER>::TAPS;
  Index offsets[COUNT];
  Real weights[COUNT];

  Taps() = default;
  __device__ Taps(const Sampling<FILTER>& sampling, Index output, Index first) {
    UNROLL(k, COUNT) {
      offsets[k] = sampling.clamp(first + k) * Index(sampling.source_stride);
      weights[k] = sampling.template weight<Real>(output, first + k);
    }
  }
};

// A thread walks down a strip of outputs: a vector of COLUMNS, or a column of several channels.
// It keeps the input rows under it in registers, already interpolated along the other axes, so that
// enlarging reads each row once.
//
// If rows grow by a FACTOR that divides COLUMNS, the compiler sees which taps the columns share,
// and loads those once. Otherwise FACTOR is 0.
template <class T, class Out, class Real, class Index, Filter DEPTH, Filter HEIGHT, Filter BREADTH,
          class Channels, int RANK, int COLUMNS, int FACTOR>
__global__ void __launch_bounds__(THREADS)
    interpolate(const Launch<DEPTH, HEIGHT, BREADTH, Channels, RANK> launch) {
  wait_for_prior_grid();
  constexpr int LINES = Sampling<HEIGHT>::TAPS, WIDTH = COLUMNS * Channels::WIDTH;
  if (global_thread() >= launch.axes.size) return;
  const auto at = launch.axes.locate(Index(global_thread()));
  const auto& lines = launch.lines;
  const Taps<Real, Index, DEPTH> planes(launch.planes, at.of[2], launch.planes.first_tap(at.of[2]));
  Taps<Real, Index, BREADTH> columns[COLUMNS];
  UNROLL(c, COLUMNS) {
    Index first = launch.columns.first_tap(at.of[4] + c);
    if constexpr (FACTOR)
      first = at.of[4] / FACTOR + ((c + FACTOR / 2) / FACTOR - columns[c].COUNT / 2);
    columns[c] = {launch.columns, at.of[4] + c, first};
  }
  const T* x = static_cast<const T*>(launch.x) + at.of[0];
  Out* out = static_cast<Out*>(launch.result) + at.of[1] +
             at.of[2] * Index(launch.planes.result_stride) +
             at.of[4] * Index(launch.columns.result_stride);

  const auto read = [&](Index line, Real (&sums)[WIDTH]) {
    UNROLL(p, planes.COUNT) {
      const T* row = x + (lines.clamp(line) * Index(lines.source_stride) + planes.offsets[p]);
      UNROLL(c, COLUMNS) UNROLL(k, columns[c].COUNT) {
        const auto values = launch.channels.read(row, columns[c].offsets[k]);
        const Real weight = planes.weights[p] * columns[c].weights[k];
        UNROLL(j, Channels::WIDTH) {
          const Real term = Real(widen(values.at[j])) * weight;
          sums[c + j] = p || k ? sums[c + j] + term : term;
        }
      }
    }
  };

  Real held[LINES][WIDTH];
  Index top = -2 * LINES;  // the line in held[0]
  const Index end = min(at.of[3] + Index(launch.rows), Index(lines.outputs));
#pragma unroll 1
  for (Index row = at.of[3]; row < end; ++row) {
    const Index first = lines.first_tap(row);
    if (first - top == 1) {
      UNROLL(k, LINES - 1) UNROLL(j, WIDTH) held[k][j] = held[k + 1][j];
      read(first + LINES - 1, held[LINES - 1]);
    } else if (first != top) {
      UNROLL(k, LINES) read(first + k, held[k]);
    }
    top = first;
    Real sums[WIDTH];
    UNROLL(k, LINES) {
      const Real weight = lines.template weight<Real>(row, first + k);
      UNROLL(j, WIDTH) sums[j] = k ? sums[j] + held[k][j] * weight : held[k][j] * weight;
    }
    const Index offset = row * Index(lines.result_stride);
    if constexpr (COLUMNS > 1) Batch<COLUMNS, true>().write(out, offset, sums);
    else launch.channels.write(out, offset, sums);
  }
}
