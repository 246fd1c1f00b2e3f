// What the filter kernels share. A block computes a tile of rows and columns in two steps.
//
// First a thread reads a piece of one column from global memory, filters it along the rows, and
// *stages* the sums in shared memory, halo columns included. Then a thread reads vectors from
// there, filters them along the columns, and stores vectors. So both sides are coalesced, and all
// overlapping windows are read from registers.
//
// Every sum starts at tap 0, whatever the tile's shape is, so a crop gives the same bits.

// ---- Compile-time parameters.

// The taps along one axis: a loop over CHUNK at a time, unless that is 0, and then TAIL more. With
// neither, the axis is not filtered.
template <int CHUNK, int TAIL, int CAPACITY = TAIL> struct Taps {
  static constexpr int chunk = CHUNK, tail = TAIL, capacity = CAPACITY ? CAPACITY : 1;
  static constexpr bool present = CHUNK || TAIL;

  __device__ static int looped(int taps) { return CHUNK ? taps - TAIL : 0; }
};

// A thread stages HEIGHT rows of LANES columns, and stores WIDTH columns of ROWS rows. Neighbouring
// taps lie CHANNELS columns apart.
template <int HEIGHT, int LANES, int WIDTH, int ROWS, int CHANNELS> struct Shape {
  static constexpr int height = HEIGHT, lanes = LANES, width = WIDTH, rows = ROWS;
  static constexpr int channels = CHANNELS;
};

// Without FILLS, no border is constant.
template <class INDEX, class INPUT, class REAL, class OUTPUT, bool FILLS> struct Types {
  using Index = INDEX;
  using Input = INPUT;
  using Real = REAL;
  using Output = OUTPUT;
  static constexpr bool fills = FILLS;
};

// ---- Launch parameters.

enum { X, Y, PARTIAL };  // the operands that have strides

// One axis. Output i reads input i - anchor + tap.
struct Line {
  int64 size, strides[3];
  int64 taps, anchor, border;
  int64 first_weight, weight_stride, fill;  // for weights in memory: where they lie
  int64 tile;
  Count tiles;
};

// `batch` has the remaining axes. Its first `interleaved` items share cache lines.
template <int OUTER, int RANK> struct Geometry {
  static constexpr int outer_axes = OUTER;
  Line columns, rows, outer[OUTER];
  Count interleaved, staged_columns, vectors;
  int64 staged_rows, mapped_rows, pitch;
  Axes<RANK, 3> batch;
};

// ---- The two steps.

template <class Index> constexpr Index OUTSIDE = Index(uint64(1) << (8 * sizeof(Index) - 1));

// Returns the offset in x for any position along a line, or OUTSIDE beyond a constant border.
template <int CHANNELS = 1, class Index> __device__ Index offset_of(Index at, const Line& line) {
  if (at < 0 || at >= Index(line.size)) {
    if (line.border == CONSTANT) return OUTSIDE<Index>;
    const Index channel = (at % CHANNELS + CHANNELS) % CHANNELS;
    const Index pixels = Index(line.size) / CHANNELS;
    at = map_border((at - channel) / CHANNELS, pixels, line.border) * CHANNELS + channel;
  }
  return at * Index(line.strides[X]);
}

// Reads shared memory in vectors of up to WIDTH elements. The last may reach past `values`.
template <int WIDTH, class T, int COUNT>
__device__ void read_run(T (&values)[COUNT], const T* first) {
  constexpr int VECTOR = WIDTH * sizeof(T) > 16 ? 16 / sizeof(T) : WIDTH;
  UNROLL(i, (COUNT + VECTOR - 1) / VECTOR) {
    const auto chunk = read_chunk<VECTOR>(first + i * VECTOR);
    UNROLL(e, VECTOR) if (i * VECTOR + e < COUNT) values[i * VECTOR + e] = chunk.at[e];
  }
}

template <int TAPS, int STEP, bool SKIPS_ZEROS, class Real, int LANES, int COUNT, int READS>
__device__ void multiply_add(Real (&sums)[LANES][COUNT], const Real (&inputs)[LANES][READS],
                             const Real* weights) {
  UNROLL(t, TAPS) {
    const Real weight = weights[t];
    if (SKIPS_ZEROS && weight == 0) continue;
    UNROLL(l, LANES) UNROLL(i, COUNT) sums[l][i] = fma(inputs[l][i + t * STEP], weight, sums[l][i]);
  }
}

template <class Types, class Shape, class Geometry> struct Tile {
  using Index = typename Types::Index;
  using Input = typename Types::Input;
  using Real = typename Types::Real;
  using Output = typename Types::Output;
  static constexpr int HEIGHT = Shape::height, LANES = Shape::lanes, WIDTH = Shape::width;
  static constexpr int CHANNELS = Shape::channels;

  const Geometry& geometry;
  Index column, row, outer[Geometry::outer_axes];  // of the block's first output
  Offsets<Index, 3> batch;
  int own_row, own_column;  // of the thread's first output, in the tile
  bool has_outputs;

  __device__ Tile(const Geometry& geometry) : geometry(geometry) {
    Index block = blockIdx.x;
    const auto first_of = [&](const Line& line) {
      return line.tiles.take(block) * Index(line.tile);
    };
    const Index item = geometry.interleaved.take(block);
    column = first_of(geometry.columns);
    row = first_of(geometry.rows);
    UNROLL(i, Geometry::outer_axes) outer[i] = first_of(geometry.outer[i]);
    batch = geometry.batch.locate(block * Index(geometry.interleaved.size) + item);
    own_row = threadIdx.x;
    own_column = geometry.vectors.take(own_row) * WIDTH;
    own_row *= Shape::rows;
    has_outputs = own_row < min(Index(geometry.rows.tile), Index(geometry.rows.size) - row) &&
                  own_column < Index(geometry.columns.size) - column;
  }

  // Shared memory holds the offset in x of each row that is read, and then the staged planes.
  __device__ static Index* row_offsets() {
    extern __shared__ __align__(16) uint8 memory[];
    return reinterpret_cast<Index*>(memory);
  }

  __device__ Real* staged(int plane, int row, int column) const {
    Real* first = reinterpret_cast<Real*>(row_offsets() + int(geometry.mapped_rows));
    return first + (plane * int(geometry.staged_rows) + row) * int(geometry.pitch) + column;
  }

  __device__ void map_rows(Index first_tap) const {
    const Index first = row - Index(geometry.rows.anchor) + first_tap;
    for (int i = threadIdx.x; i < int(geometry.mapped_rows); i += blockDim.x) {
      row_offsets()[i] = offset_of(first + i, geometry.rows);
    }
  }

  // Where a thread reads the pieces of columns that it stages.
  struct Sources {
    const Input* columns[LANES];
    const Index* rows[LANES];  // in row_offsets
    bool is_outside[LANES];
    Real fill;

    // `first` is a multiple of STEP.
    template <int STEP, int READS>
    __device__ void read(Real (&inputs)[LANES][READS], int first) const {
      UNROLL(l, LANES) {
        Index offsets[READS];
        read_run<STEP == 1 ? 1 : HEIGHT>(offsets, rows[l] + first);
        UNROLL(i, READS) {
          if constexpr (Types::fills) {
            const bool inside = !is_outside[l] && offsets[i] != OUTSIDE<Index>;
            const Real value = widen(read_if<1>(inside, columns[l] + offsets[i]).at[0]);
            inputs[l][i] = inside ? value : fill;
          } else {
            inputs[l][i] = widen(columns[l][offsets[i]]);
          }
        }
      }
    }

    template <int TAPS, class Rows, bool SKIPS_ZEROS, int PLANES>
    __device__ void add_rows(Real (&sums)[PLANES][LANES][HEIGHT],
                             const Real (&weights)[PLANES][Rows::capacity], int first) const {
      Real inputs[LANES][HEIGHT + TAPS - 1];
      read<Rows::chunk>(inputs, first);
      UNROLL(p, PLANES) multiply_add<TAPS, 1, SKIPS_ZEROS>(sums[p], inputs, weights[p] + first);
    }
  };

  // Stages one plane for each row of `weights`. `first_tap` is along the columns.
  template <class Rows, bool SKIPS_ZEROS, int PLANES>
  __device__ void stage(const Input* x, bool all_outside, Index first_tap,
                        const Real (&weights)[PLANES][Rows::capacity], Real row_fill,
                        Real column_fill) const {
    const Index left = column + (first_tap - Index(geometry.columns.anchor)) * CHANNELS;
    const int items = int(geometry.staged_rows) / HEIGHT * int(geometry.staged_columns.size);
#pragma unroll 1
    for (int item = threadIdx.x; item < items; item += LANES * blockDim.x) {
      Sources sources;
      sources.fill = row_fill;
      int tops[LANES], columns[LANES];
      UNROLL(l, LANES) {
        // A lane without an item repeats the first, so that no branch lies between the loads.
        tops[l] = item + l * blockDim.x < items ? item + l * blockDim.x : item;
        columns[l] = geometry.staged_columns.take(tops[l]);
        tops[l] *= HEIGHT;
        const Index offset = offset_of<CHANNELS>(left + columns[l], geometry.columns);
        sources.columns[l] = settled(x + offset);
        sources.rows[l] = row_offsets() + tops[l];
        sources.is_outside[l] = Types::fills && (all_outside || offset == OUTSIDE<Index>);
      }

      Real sums[PLANES][LANES][HEIGHT] = {};
      const int looped = Rows::looped(geometry.rows.taps);
      if constexpr (!Rows::present) UNROLL(p, PLANES) sources.template read<0>(sums[p], 0);
      if constexpr (Rows::chunk > 0) {
#pragma unroll 1
        for (int first = 0; first < looped; first += Rows::chunk) {
          sources.template add_rows<Rows::chunk, Rows, SKIPS_ZEROS>(sums, weights, first);
        }
      }
      if constexpr (Rows::tail > 0) {
        sources.template add_rows<Rows::tail, Rows, SKIPS_ZEROS>(sums, weights, looped);
      }
      UNROLL(p, PLANES) UNROLL(l, LANES) UNROLL(i, HEIGHT) {
        *staged(p, tops[l] + i, columns[l]) = sources.is_outside[l] ? column_fill : sums[p][l][i];
      }
    }
  }

  // Filters COUNT staged rows along the columns. `first` is the first tap's input.
  template <int TAPS, bool SKIPS_ZEROS, int COUNT>
  __device__ void add_columns(Real (&sums)[COUNT][WIDTH], const Real* first,
                              const Real* weights) const {
    Real inputs[COUNT][WIDTH + (TAPS - 1) * CHANNELS];
    UNROLL(r, COUNT) read_run<WIDTH>(inputs[r], first + r * int(geometry.pitch));
    multiply_add<TAPS, CHANNELS, SKIPS_ZEROS>(sums, inputs, weights);
  }

  // Filters one staged row with all taps.
  template <class Columns, bool SKIPS_ZEROS>
  __device__ void filter_row(Real (&sums)[1][WIDTH], const Real* row, const Real* weights) const {
    const int looped = Columns::looped(geometry.columns.taps);
    if constexpr (!Columns::present) read_run<WIDTH>(sums[0], row);
    if constexpr (Columns::chunk > 0) {
#pragma unroll 1
      for (int first = 0; first < looped; first += Columns::chunk) {
        add_columns<Columns::chunk, SKIPS_ZEROS>(sums, row + first * CHANNELS, weights + first);
      }
    }
    if constexpr (Columns::tail > 0) {
      add_columns<Columns::tail, SKIPS_ZEROS>(sums, row + looped * CHANNELS, weights + looped);
    }
  }

  // Returns the offset of the thread's first output, in Y or PARTIAL.
  __device__ Index own_offset(int operand) const {
    Index offset = batch.of[operand] + (row + own_row) * Index(geometry.rows.strides[operand]) +
                   (column + own_column) * Index(geometry.columns.strides[operand]);
    UNROLL(i, Geometry::outer_axes) offset += outer[i] * Index(geometry.outer[i].strides[operand]);
    return offset;
  }

  __device__ bool has_row(int r) const { return row + own_row + r < Index(geometry.rows.size); }
  __device__ Index columns_left() const {
    return Index(geometry.columns.size) - column - own_column;
  }

  // Asks L2 for the inputs under the thread's outputs. Other blocks do so for the halo.
  __device__ void prefetch(const Input* x) const {
    x += (column + own_column) * Index(geometry.columns.strides[X]);
    UNROLL(r, Shape::rows) {
      const Input* first = x + (row + own_row + r) * Index(geometry.rows.strides[X]);
      if (has_row(r)) asm volatile("prefetch.global.L2 [%0];" : : "l"(first));
    }
  }

  __device__ void store(Output* first, const Real (&sums)[WIDTH]) const {
    Chunk<Output, WIDTH> results;
    UNROLL(i, WIDTH) {
      results.at[i] = convert<Output>(is_same<Output, bool> ? Real(sums[i] > Real(0.5)) : sums[i]);
    }
    const Index stride = geometry.columns.strides[Y];
    if (stride == 1 && columns_left() >= WIDTH && uint64(first) % alignof(decltype(results)) == 0) {
      write_chunk(first, results);
    } else {
      UNROLL(i, WIDTH) if (i < columns_left()) first[i * stride] = results.at[i];
    }
  }
};
