// A separable filter along up to three axes, in one pass over memory; or the sum of a few.
//
// The rows and the columns are tile.cuh's. Along the third axis, the depth, a block walks from
// plane to plane, and each thread keeps the unfinished sums of the next few planes in registers.

// Where the weights are. FACTORS are factor.cu's, which say first whether the kernel should run.
enum Source { PARAMETERS, OPERAND, FACTORS };

template <class Real, int ADDENDS, class ROWS, class COLUMNS, class DEPTH>
struct alignas(8) Weights {
  using Rows = ROWS;
  using Columns = COLUMNS;
  using Depth = DEPTH;
  static constexpr int addends = ADDENDS;
  Real rows[ADDENDS][Rows::capacity], columns[ADDENDS][Columns::capacity];
  Real depth[ADDENDS][Depth::capacity];
};

template <class Geometry, class Weights> struct Launch {
  const void *x, *weights_in_memory, *partial;
  void* y;
  int64 adds_partial;  // which has the type of the sums, and may be y itself
  double fill;
  Geometry geometry;
  Weights weights;
};

template <class W, class Real, int CAPACITY>
__device__ void fetch_weights(Real (&weights)[CAPACITY], const void* memory, const Line& line) {
  const W* first = static_cast<const W*>(memory) + line.first_weight;
  for (int i = threadIdx.x; i < line.taps; i += blockDim.x) {
    weights[i] = widen(first[i * line.weight_stride]);
  }
}

// Takes the next plane's value into the sums that still need it, and returns the one it completes.
template <bool SKIPS_ZEROS, class Real, int TAPS>
__device__ Real advance_depth(Real (&sums)[TAPS], Real value, const Real (&weights)[TAPS]) {
#pragma unroll
  for (int t = TAPS - 1; t >= 0; --t) {
    const Real before = t ? sums[t - 1] : 0;
    sums[t] = SKIPS_ZEROS && weights[t] == 0 ? before : fma(value, weights[t], before);
  }
  return sums[TAPS - 1];
}

template <class Types, class Shape, class Geometry, class Weights, Source SOURCE, class W,
          bool SKIPS_ZEROS, int BLOCK, int MIN_BLOCKS>
__global__ __launch_bounds__(BLOCK, MIN_BLOCKS)
void separable(const __grid_constant__ Launch<Geometry, Weights> launch) {
  using Index = typename Types::Index;
  using Real = typename Types::Real;
  using Rows = typename Weights::Rows;
  using Columns = typename Weights::Columns;
  using Depth = typename Weights::Depth;
  constexpr int ADDENDS = Weights::addends, WIDTH = Shape::width;
  const Geometry& geometry = launch.geometry;
  const Line& depth = geometry.outer[0];
  const Tile<Types, Shape, Geometry> tile(geometry);
  tile.map_rows(0);
  wait_for_prior_grid();

  const Weights* weights = &launch.weights;
  Real row_fill = launch.fill, column_fill = launch.fill, depth_fill = launch.fill;
  if constexpr (SOURCE == FACTORS) {
    const Real* factors = static_cast<const Real*>(launch.weights_in_memory);
    if (factors[0] == 0) return;
    row_fill = factors[geometry.rows.fill];
    column_fill = factors[geometry.columns.fill];
    depth_fill = factors[depth.fill];
  }
  if constexpr (SOURCE != PARAMETERS) {
    __shared__ Weights fetched;
    const void* memory = launch.weights_in_memory;
    if (Rows::present) fetch_weights<W>(fetched.rows[0], memory, geometry.rows);
    if (Columns::present) fetch_weights<W>(fetched.columns[0], memory, geometry.columns);
    if (Depth::present) fetch_weights<W>(fetched.depth[0], memory, depth);
    weights = &fetched;
  }

  const auto* x = static_cast<const typename Types::Input*>(launch.x) + tile.batch.of[X];
  const int planes = Depth::present ? min(Index(depth.tile), Index(depth.size) - tile.outer[0]) : 1;
  Real unfinished[Depth::present ? Shape::rows : 1][ADDENDS][WIDTH][Depth::capacity] = {};
  // The output plane that an input plane completes. It is negative while the sums fill up.
#pragma unroll 1
  for (int plane = 1 - Depth::capacity; plane < planes; ++plane) {
    const Index last_tap = tile.outer[0] + plane + Depth::capacity - 1 - Index(depth.anchor);
    const Index offset = Depth::present ? offset_of(last_tap, depth) : 0;
    const bool is_outside = Types::fills && offset == OUTSIDE<Index>;
    __syncthreads();
    if (!is_outside) {
      tile.template stage<Rows, SKIPS_ZEROS>(x + offset, false, 0, weights->rows, row_fill,
                                             column_fill);
    }
    __syncthreads();
    if (!tile.has_outputs) continue;
    if (Depth::present && 0 <= last_tap + 2 && last_tap + 2 < Index(depth.size)) {
      tile.prefetch(x + (last_tap + 2) * Index(depth.strides[X]));
    }

    // Only a short filter's rows are worth the code, but the depth needs its sums in registers.
    constexpr bool UNROLLS = Depth::present || (!Columns::chunk && Columns::tail < 12);
#pragma unroll (UNROLLS ? Shape::rows : 1)
    for (int r = 0; r < Shape::rows; ++r) {
      Real total[WIDTH];
      UNROLL(a, ADDENDS) {
        const Real* staged = tile.staged(a, tile.own_row + r, tile.own_column);
        Real sums[1][WIDTH] = {};
        tile.template filter_row<Columns, SKIPS_ZEROS>(sums, staged, weights->columns[a]);
        UNROLL(i, WIDTH) {
          Real sum = is_outside ? depth_fill : sums[0][i];
          if constexpr (Depth::present) {
            sum = advance_depth<SKIPS_ZEROS>(unfinished[r][a][i], sum, weights->depth[a]);
          }
          total[i] = a ? total[i] + sum : sum;
        }
      }
      if (plane < 0 || !tile.has_row(r)) continue;
      const auto offset_in = [&](int operand) {
        return tile.own_offset(operand) + plane * Index(depth.strides[operand]) +
               r * Index(geometry.rows.strides[operand]);
      };
      if (launch.adds_partial) {
        const Real* partial = static_cast<const Real*>(launch.partial) + offset_in(PARTIAL);
        const Index stride = geometry.columns.strides[PARTIAL];
        UNROLL(i, WIDTH) if (i < tile.columns_left()) total[i] += partial[i * stride];
      }
      tile.store(static_cast<typename Types::Output*>(launch.y) + offset_in(Y), total);
    }
  }
}
