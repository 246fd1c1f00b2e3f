// A filter with any weights, of any rank. A weight of 0 reads nothing.
//
// A block takes the window in pieces of up to ROW_TAPS rows and COLUMN_TAPS columns of one plane.
// For each it stages the inputs, unfiltered, and adds one row of weights after another. A piece
// that sticks out of the window has zeros there.

template <class Geometry> struct Launch {
  const void *x, *w;
  void* y;
  double fill;
  int64 planes, row_taps;  // of the window, and of a piece
  Geometry geometry;
};

template <class Types, class Shape, class Geometry, class W, int ROW_TAPS, int COLUMN_TAPS,
          int BLOCK>
__global__ __launch_bounds__(BLOCK, 2)
void dense(const __grid_constant__ Launch<Geometry> launch) {
  using Index = typename Types::Index;
  using Real = typename Types::Real;
  // The output rows that share each weight's load and test, as far as their inputs fit registers.
  constexpr int HALO_BYTES = (COLUMN_TAPS - 1) * Shape::channels * sizeof(Real);
  constexpr int AT_ONCE = HALO_BYTES <= 24 ? Shape::rows : HALO_BYTES <= 64 ? Shape::rows / 2 : 1;
  __shared__ alignas(16) Real weights[ROW_TAPS][(COLUMN_TAPS + 3) / 4 * 4];
  const Geometry& geometry = launch.geometry;
  const Line &rows = geometry.rows, &columns = geometry.columns;
  const Tile<Types, Shape, Geometry> tile(geometry);
  const int row_taps = launch.row_taps;
  Real sums[Shape::rows][Shape::width] = {};
  wait_for_prior_grid();

#pragma unroll 1
  for (Index top = 0; top < Index(rows.taps); top += row_taps) {
    tile.map_rows(top);
#pragma unroll 1
    for (Index plane = 0; plane < Index(launch.planes); ++plane) {
      const auto* x = static_cast<const typename Types::Input*>(launch.x) + tile.batch.of[X];
      const W* w = static_cast<const W*>(launch.w) + rows.first_weight + columns.first_weight;
      Index rest = plane;
      bool is_outside = false;
      UNROLL(i, Geometry::outer_axes) {
        const Line& line = geometry.outer[i];
        const Index tap = i + 1 < Geometry::outer_axes ? rest % Index(line.taps) : rest;
        const Index offset = offset_of(tile.outer[i] - Index(line.anchor) + tap, line);
        rest /= Index(line.taps);
        is_outside |= offset == OUTSIDE<Index>;
        x += offset;
        w += line.first_weight + tap * line.weight_stride;
      }
#pragma unroll 1
      for (Index left = 0; left < Index(columns.taps); left += COLUMN_TAPS) {
        __syncthreads();
        for (int i = threadIdx.x; i < row_taps * COLUMN_TAPS; i += blockDim.x) {
          const Index r = top + i / COLUMN_TAPS, c = left + i % COLUMN_TAPS;
          const bool inside = r < Index(rows.taps) && c < Index(columns.taps);
          weights[i / COLUMN_TAPS][i % COLUMN_TAPS] =
              inside ? Real(widen(w[r * rows.weight_stride + c * columns.weight_stride])) : 0;
        }
        const Real unused[1][1] = {};
        tile.template stage<Taps<0, 0>, false>(x, is_outside, left, unused, launch.fill, launch.fill);
        __syncthreads();
        UNROLL(group, Shape::rows / AT_ONCE) {
          Real piece[AT_ONCE][Shape::width] = {};  // one long sum would round far more
#pragma unroll 1
          for (int r = 0; r < row_taps && tile.has_outputs; ++r) {
            const int row = tile.own_row + group * AT_ONCE + r;
            const Real* staged = tile.staged(0, row, tile.own_column);
            tile.template add_columns<COLUMN_TAPS, true>(piece, staged, weights[r]);
          }
          UNROLL(r, AT_ONCE) UNROLL(i, Shape::width) sums[group * AT_ONCE + r][i] += piece[r][i];
        }
      }
    }
  }

  auto* y = static_cast<typename Types::Output*>(launch.y);
  UNROLL(r, Shape::rows) {
    if (!tile.has_outputs || !tile.has_row(r)) return;
    tile.store(y + (tile.own_offset(Y) + r * Index(rows.strides[Y])), sums[r]);
  }
}
