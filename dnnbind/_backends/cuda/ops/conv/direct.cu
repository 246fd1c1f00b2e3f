// Direct convolution with scalar multiply-adds, for any strides.
//
// A thread accumulates a tile of outputs in registers: some rows and columns of a few channels. It
// loads each input under that tile once, a column at a time; the cache serves the overlap with
// neighbouring threads. The filter is staged in shared memory, as many taps at a time as one *pass*
// unrolls. A *set* is the filters of one tile's output channels: its threads share weights.
//
// The summation order does not depend on an output's position, so a crop gives the same bits.

#define LOOP(i, count, step) _Pragma("unroll 1") for (Index i = 0; i < Index(count); i += (step))

// ---- Compile-time parameters.

// A `Span` whose taps are those of one pass. The shortest pass has LEAST taps. Without LOOPS, one
// pass takes them all.
template <class Span, int LEAST, bool LOOPS> struct Walk : Span {
  static constexpr bool loops = LOOPS;

  // Whether a pass has the tap `tap`, if `left` taps remain at its start.
  template <class Index> __device__ static bool has(int tap, Index left) {
    return tap < LEAST || tap < left;
  }
};

// A thread computes OUTPUTS channels in each of GROUPS adjacent groups, and a pass reads INPUTS
// channels of each. With GROUPS > 1, those are all of a group's channels. DEEP: the sum also loops
// over further input channels or depth taps. A block has at most SETS filter sets.
template <int GROUPS, int INPUTS, int OUTPUTS, bool DEEP, int SETS> struct Channels {
  static constexpr int groups = GROUPS, inputs = INPUTS, outputs = OUTPUTS, max_sets = SETS;
  static constexpr bool deep = DEEP;
};

// With a WIDTH, a thread's channels are contiguous, and are accessed as vectors of that width.
template <class T, int WIDTH = 0> struct Operand {
  using Element = T;
  using Held = T;  // in registers
  static constexpr bool present = !is_same<T, void>, interleaved = WIDTH > 0, packed = false;
  static constexpr int width = interleaved ? WIDTH : 1;
};

// An image whose rows are runs of narrow pixels, of which a thread takes all channels. It loads
// 32-bit words, since a load for each element would take more instructions than the sums do.
template <class T> struct Packed : Operand<T, 1> {
  using Held = float;
  static constexpr bool packed = true;
};

// What lies outside the input.
enum Outside { ZEROS, FILL, MAPPED };

// ---- Launch parameters.

// A strided dgrad has several phases along an axis; see correlation.py. A block takes one of each.
struct Phase { int64 outputs, origin, taps, w_offset, y_offset; };

template <int PHASES> struct Line {
  int64 inputs;
  Phase phases[PHASES];

  template <class Index> __device__ const Phase& take(Index& block) const {
    const Index whole = block;
    block /= PHASES;
    return phases[whole - block * PHASES];
  }
};

template <int DEPTH_PHASES, int ROW_PHASES, int COLUMN_PHASES> struct Launch {
  const void *x, *w, *bias, *residual;
  void* y;
  const void* is_done;  // if GATED: whether the separable kernel has computed the result
  double beta;          // scales the residual, unless it is 0
  double fill;
  int64 border, sets, tiles, tiles_per_block, group_inputs;
  Count set_blocks, sets_per_block, sets_per_group, column_tiles, row_tiles, slices;
  Line<DEPTH_PHASES> depth;
  Line<ROW_PHASES> rows;
  Line<COLUMN_PHASES> columns;
  int64 depth_stride, depth_dilation;
  Strides x_strides, residual_strides, y_strides;
  struct { int64 group, output, input, slice, row, column; } w_strides;
  int64 bias_stride;
};

// ---- Loads and stores.

// Returns offset + stride * count, wrapping, as the offsets of elements that are never accessed may
// overflow. This also keeps the sum in one register.
template <class Index> __device__ Index advance(Index offset, Index stride, int64 count = 1) {
  return Index(uint64(offset) + uint64(stride) * uint64(count));
}

// Reads words from an address of any alignment, or zeros unless `wanted`.
template <int COUNT>
__device__ void read_words(uint32 (&words)[COUNT], bool wanted, const void* at) {
  const uint32* first = settled(reinterpret_cast<const uint32*>(uint64(at) & ~uint64(3)));
  uint32 aligned[COUNT + 1] = {};
  if (wanted) UNROLL(i, COUNT + 1) aligned[i] = first[i];
  UNROLL(i, COUNT) words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * uint32(uint64(at)));
}

// Returns one of a word's integers. It becomes the low bits of the float 2^23, which takes fewer
// instructions than masking and converting it.
template <class T> __device__ float unpack(uint32 word, int element) {
  constexpr uint32 SIGN = is_same<T, int16> ? 0x8000 : 0;
  const uint32 bytes = sizeof(T) == 1 ? 0x7440 + element : 0x7410 + 0x22 * element;
  return __uint_as_float(__byte_perm(word ^ SIGN * 0x10001, 0x4b000000, bytes)) - (0x1p23f + SIGN);
}

// Adds the products of four unsigned bytes and four signed ones.
__device__ int dot_bytes(uint32 pixels, uint32 weights, int sum) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pixels), "r"(weights));
  return sum;
}

// The offsets of a span's inputs, of which there are fewer than 32. With MASKS (a constant border),
// positions outside the image are masked off instead of mapped into it.
template <class Index, class Along, bool MASKS> struct AxisOffsets {
  static constexpr int COUNT = Along::reads;
  Index offset[COUNT];
  uint32 inside = ~0u;  // one bit per position

  __device__ AxisOffsets(Index first, Index size, Index stride, int border) {
    const auto at = [&](int i) { return first + Index(Along::position_of(i)); };
    UNROLL(i, COUNT) offset[i] = advance(Index(0), stride, at(i));
    if constexpr (MASKS && Along::overlaps) {
      const int start = min(max(-first, Index(0)), Index(COUNT));
      const int stop = min(max(size - first, Index(0)), Index(COUNT));
      inside = ~0u << start & ~(~0u << stop);
    } else if constexpr (MASKS) {
      UNROLL(i, COUNT) inside ^= uint32(at(i) < 0 || at(i) >= size) << i;
    } else if (first < 0 || at(COUNT - 1) >= size) {
      UNROLL(i, COUNT) {
        if (at(i) < 0 || at(i) >= size) offset[i] = map_border(at(i), size, border) * stride;
      }
    }
  }
};

// The origin of a thread's tile, and how many rows and columns of the result remain from there.
template <class Index> struct TileOrigin {
  Index image, channel, slice, row, column, phase_offset, rows, columns;
};

// A thread's tile of the result or the residual. Each row is a run of channels, column by column.
template <class Of, class Index, int ROWS, int COLUMNS, int CHANNELS> struct OutputTile {
  using T = typename Of::Element;
  static constexpr int RUN = COLUMNS * CHANNELS;
  T* data;
  Index first, row, column, channel, rows, columns;

  __device__ OutputTile(const void* data, const Strides& strides, const TileOrigin<Index>& at)
      : data((T*)data), row(strides.row), column(strides.column),
        channel(Of::interleaved ? 1 : strides.channel), rows(at.rows), columns(at.columns) {
    first = at.image * Index(strides.image) + at.channel * Index(strides.channel) +
            at.slice * Index(strides.slice) + at.row * row + at.column * column + at.phase_offset;
  }

  __device__ T* at(int y, int i) const {
    return data + advance(advance(first, row, y), column, i / CHANNELS) + i % CHANNELS * channel;
  }

  // Whether the tile's rows consist of aligned vectors. That depends on the image's width.
  __device__ bool in_chunks(int width) const {
    const Index run = min(columns, Index(COLUMNS)) * CHANNELS;
    return (uint64(data + first) / sizeof(T) | row | run) % width == 0;
  }

  __device__ bool has(int i) const { return i < CHANNELS || i / CHANNELS < columns; }

  template <int WIDTH = Of::width, class Real>
  __device__ void add_to(Real (&sums)[ROWS][RUN], Real factor) const {
    if constexpr (WIDTH > 1) if (!in_chunks(WIDTH)) return add_to<WIDTH / 2>(sums, factor);
    UNROLL(y, ROWS) UNROLL(i, RUN / WIDTH) {
      const auto chunk = read_if<WIDTH>(y < rows && has(i * WIDTH), at(y, i * WIDTH));
      UNROLL(e, WIDTH) sums[y][i * WIDTH + e] += factor * widen(chunk.at[e]);
    }
  }

  template <int WIDTH = Of::width> __device__ void write(const T (&results)[ROWS][RUN]) const {
    if constexpr (WIDTH > 1) if (!in_chunks(WIDTH)) return write<WIDTH / 2>(results);
    UNROLL(y, ROWS) UNROLL(i, RUN / WIDTH) {
      if (y >= rows) return;
      Chunk<T, WIDTH> chunk;
      UNROLL(e, WIDTH) chunk.at[e] = results[y][i * WIDTH + e];
      if (has(i * WIDTH)) write_chunk(at(y, i * WIDTH), chunk);
    }
  }
};

// ---- The main loop.

template <class Launch, class Index, class Rows, class Columns, class Chan, Outside OUTSIDE,
          class X, class W>
struct Correlation {
  using T = typename X::Element;
  using Real = decltype(Wide<T>() * 1.f);
  static constexpr int INPUTS = Chan::groups * Chan::inputs, OUTPUTS = Chan::groups * Chan::outputs;
  static constexpr int ROWS = Rows::outputs, RUN = Columns::outputs * OUTPUTS;
  static constexpr bool MASKS = OUTSIDE != MAPPED;
  static constexpr int WEIGHTS = Columns::taps * Rows::taps * Chan::inputs * OUTPUTS;
  // A pitch of an odd number of 16-byte vectors avoids bank conflicts between adjacent sets.
  static constexpr int PITCH = ((WEIGHTS * sizeof(Real) + 15) / 16 | 1) * 16 / sizeof(Real);
  template <class Of> using Tile = OutputTile<Of, Index, ROWS, Columns::outputs, OUTPUTS>;
  using Column = Chunk<typename X::Held, X::width>[Rows::reads][INPUTS / X::width];
  // If X is packed: the words that hold a row of a pass's inputs.
  static constexpr int PER_WORD = X::packed ? 4 / sizeof(T) : 1;
  static constexpr int WORDS = (Columns::reads * INPUTS + PER_WORD - 1) / PER_WORD;
  using Words = uint32[Rows::reads][WORDS];
  static constexpr bool TRIES_INTEGERS =
      X::packed && is_same<T, uint8> && OUTSIDE != FILL && Chan::groups * Chan::max_sets == 1 &&
      !(Chan::deep || Rows::loops || Columns::loops);
  struct Pass { Index slice, input, row, column; };  // its first tap and channel

  const Launch& launch;
  const Phase *depth, *rows, *columns;
  Index first_set;
  int sets = 1, set = 0;  // within the block
  TileOrigin<Index> at;
  Real sums[ROWS][RUN] = {};

  __device__ Correlation(const Launch& launch) : launch(launch) {
    Index block = blockIdx.x, thread = threadIdx.x;
    // Adjacent blocks take the phases of the same tiles, whose loads and stores meet in the cache.
    columns = &launch.columns.take(block);
    rows = &launch.rows.take(block);
    depth = &launch.depth.take(block);
    first_set = launch.set_blocks.take(block) * Index(launch.sets_per_block.size);
    if constexpr (Chan::max_sets > 1) {
      sets = min(Index(launch.sets_per_block.size), Index(launch.sets) - first_set);
      set = launch.sets_per_block.take(thread);
    }
    Index tile = block * Index(launch.tiles_per_block) + thread;
    // An idle thread still helps to load the weights. It repeats tile 0's sums, and stores nothing.
    const bool idle = set >= sets || tile >= Index(launch.tiles);
    if (idle) set = tile = 0;
    at.channel = (first_set + set) * OUTPUTS;
    at.column = launch.column_tiles.take(tile) * Columns::outputs;
    at.row = launch.row_tiles.take(tile) * ROWS;
    at.slice = launch.slices.take(tile);
    at.image = tile;
    at.phase_offset = Index(depth->y_offset) + Index(rows->y_offset) + Index(columns->y_offset);
    at.columns = Index(columns->outputs) - at.column;
    // A later phase may be one output shorter than the tiles were counted for.
    const bool stores = !idle && at.columns > 0 && at.slice < Index(depth->outputs);
    at.rows = stores ? Index(rows->outputs) - at.row : 0;
  }

  __device__ static Real& weight(int set, int s, int r, int c, int k) {
    __shared__ alignas(16) Real weights[Chan::max_sets][PITCH];
    return weights[set][((s * Rows::taps + r) * Chan::inputs + c) * OUTPUTS + k];
  }

  __device__ bool has(Pass pass, int r, int s) const {
    return Columns::has(s, Index(columns->taps) - pass.column) &&
           Rows::has(r, Index(rows->taps) - pass.row);
  }

  __device__ void fetch_weights(Pass pass) const {
    if (Chan::deep || Rows::loops || Columns::loops) __syncthreads();
    const auto& strides = launch.w_strides;
    const Index first = Index(depth->w_offset) + Index(rows->w_offset) + Index(columns->w_offset);
    for (int i = threadIdx.x; i < sets * WEIGHTS; i += blockDim.x) {
      uint32 rest = i;
      const auto next = [&](uint32 size) { const int at = rest % size; rest /= size; return at; };
      const int s = next(Columns::taps), r = next(Rows::taps), c = next(Chan::inputs);
      const int k = next(Chan::outputs), g = next(Chan::groups);
      if (!has(pass, r, s)) continue;
      Index group = first_set + rest;
      const Index output = launch.sets_per_group.take(group) * Chan::outputs + k;
      const Index offset =
          first + (group * Chan::groups + g) * Index(strides.group) +
          output * Index(strides.output) + (pass.input + c) * Index(strides.input) +
          pass.slice * Index(strides.slice) + (pass.row + r) * Index(strides.row) +
          (pass.column + s) * Index(strides.column);
      weight(rest, s, r, c, g * Chan::outputs + k) = widen(static_cast<const W*>(launch.w)[offset]);
    }
    __syncthreads();
  }

  template <class Along>
  __device__ auto offsets(Index output, Index tap, Index origin, Index size, Index stride) const {
    const Index first = origin + output * Index(Along::stride) + tap * Index(Along::dilation);
    return AxisOffsets<Index, Along, MASKS>(first, size, stride, launch.border);
  }

  // Accumulates input column `j` of the pass into every output whose window covers that column.
  __device__ void multiply(const Column& column, uint32 inside, int j, Pass pass) {
    UNROLL(x, Columns::outputs) {
      const int s = Columns::tap_of(j, x);
      if (s < 0) continue;
      UNROLL(r, Rows::taps) {
        if (!has(pass, r, s)) continue;
        UNROLL(c, Chan::inputs) UNROLL(k, OUTPUTS) {
          const Real factor = weight(set, s, r, c, k);
          const int input = k / Chan::outputs * Chan::inputs + c;
          UNROLL(y, ROWS) {
            const int i = Rows::read_of(y, r);
            const Real value = widen(column[i][input / X::width].at[input % X::width]);
            Real& sum = sums[y][x * OUTPUTS + k];
            const bool is_filled = OUTSIDE == FILL && !(inside >> i & 1);
            sum = fma(is_filled ? Real(launch.fill) : value, factor, sum);
          }
        }
      }
    }
  }

  // Takes four multiply-adds to an instruction, if all weights are int8, and tells whether they
  // are. Such sums are exact either way.
  __device__ bool add_as_integers(const Words& words) {
    constexpr int BYTES = Columns::taps * INPUTS, SPAN = (BYTES + 6) / 4;
    // A filter's rows as words, for a window that begins at each byte of a word.
    __shared__ alignas(16) uint32 table[4 * OUTPUTS * Rows::taps * SPAN];
    bool are_int8 = true;
    for (uint32 i = threadIdx.x; i < sizeof(table) / 4; i += blockDim.x) {
      const int r = i / SPAN % Rows::taps, k = i / (SPAN * Rows::taps) % OUTPUTS;
      const int first = i % SPAN * 4 - i / (SPAN * Rows::taps * OUTPUTS);
      uint32 word = 0;
      UNROLL(b, 4) {
        const uint32 e = first + b;
        const Real factor = e < BYTES ? weight(0, e / INPUTS, r, e % INPUTS, k) : 0;
        are_int8 &= convert<int8>(factor) == factor;
        word |= uint8(convert<int8>(factor)) << 8 * b;
      }
      table[i] = word;
    }
    if (!__syncthreads_and(are_int8)) return false;
    UNROLL(x, Columns::outputs) UNROLL(k, OUTPUTS) {
      const int first = x * INPUTS / 4, shift = x * INPUTS % 4;
      int totals[ROWS] = {};
      UNROLL(r, Rows::taps) UNROLL(i, SPAN) UNROLL(y, ROWS) {
        if (4 * i >= shift + BYTES) continue;
        const uint32 factors = table[((shift * OUTPUTS + k) * Rows::taps + r) * SPAN + i];
        totals[y] = dot_bytes(words[y + r][first + i], factors, totals[y]);
      }
      UNROLL(y, ROWS) sums[y][x * OUTPUTS + k] = totals[y];
    }
    return true;
  }

  __device__ void add(Pass pass) {
    const Strides& strides = launch.x_strides;
    const Index channel_stride = X::interleaved ? 1 : strides.channel;
    const AxisOffsets<Index, Span<1, 1, 1, 1, true>, true> slice(
        Index(depth->origin) + at.slice * Index(launch.depth_stride) +
            pass.slice * Index(launch.depth_dilation),
        launch.depth.inputs, strides.slice, CONSTANT);
    const auto down =
        offsets<Rows>(at.row, pass.row, rows->origin, launch.rows.inputs, strides.row);
    const auto across = offsets<Columns>(at.column, pass.column, columns->origin,
                                         launch.columns.inputs, strides.column);
    Index group = first_set + set;
    launch.sets_per_group.take(group);
    const Index channel = group * Chan::groups * Index(launch.group_inputs) + pass.input;
    const Index plane =
        advance(at.image * Index(strides.image) + channel * channel_stride, slice.offset[0]);
    const T* x = static_cast<const T*>(launch.x);

    const auto rows_inside = [&](int j) {
      return slice.inside & across.inside >> j & 1 ? down.inside : 0;
    };
    const auto read = [&](uint32 inside, int i, int j, int c) {
      const Index top = advance(plane, across.offset[j]);
      const T* first = X::interleaved
                           ? x + advance(top, down.offset[i]) + c * X::width
                           : x + advance(advance(top, channel_stride, c), down.offset[i]);
      if constexpr (MASKS) return read_if<X::width>(inside & 1u << i, first);
      return read_chunk<X::width>(first);
    };

    Words words = {};
    if constexpr (X::packed) {
      // Aligned words hold up to a word's elements before a run, and up to two words' after it.
      const Index start = (columns->origin + at.column + pass.column) * INPUTS;
      if (start >= PER_WORD && start + (WORDS + 1) * PER_WORD <= launch.columns.inputs * INPUTS) {
        UNROLL(i, Rows::reads) {
          read_words(words[i], down.inside >> i & 1, x + advance(plane + start, down.offset[i]));
        }
      } else {
        UNROLL(i, Rows::reads) UNROLL(e, Columns::reads * INPUTS) {
          const T element = read(rows_inside(e / INPUTS), i, e / INPUTS, e % INPUTS).at[0];
          const uint32 bits = element & ~0u >> 32 - 32 / PER_WORD;
          words[i][e / PER_WORD] |= bits << e % PER_WORD * 32 / PER_WORD;
        }
      }
      fetch_weights(pass);
      if constexpr (TRIES_INTEGERS) if (add_as_integers(words)) return;
    }
    UNROLL(j, Columns::reads) {
      const uint32 inside = rows_inside(j);
      Column column;
      UNROLL(i, Rows::reads) UNROLL(c, INPUTS / X::width) {
        if constexpr (X::packed) {
          const int e = j * INPUTS + c;
          column[i][c].at[0] = unpack<T>(words[i][e / PER_WORD], e % PER_WORD);
        } else {
          column[i][c] = read(inside, i, j, c);
        }
      }
      if (j == 0 && !X::packed) fetch_weights(pass);  // overlaps with the first column's loads
      multiply(column, inside, j, pass);
      // The compiler would keep all weights in registers, and spill. This makes it load them again.
      if constexpr (TRIES_INTEGERS && OUTPUTS > 1) __syncwarp();
    }
  }
};

template <class Launch, class Index, class Rows, class Columns, class Chan, Outside OUTSIDE,
          class X, class W, class Bias, class Residual, class Y, class Activation, bool GATED,
          int BLOCK, int MIN_BLOCKS>
__global__ __launch_bounds__(BLOCK, MIN_BLOCKS) void direct(const __grid_constant__ Launch launch) {
  using Work = Correlation<Launch, Index, Rows, Columns, Chan, OUTSIDE, X, W>;
  using Real = typename Work::Real;
  Work work(launch);
  wait_for_prior_grid();
  if (GATED && *static_cast<const Real*>(launch.is_done) != 0) return;
  LOOP(slice, Chan::deep ? work.depth->taps : 1, 1)
  LOOP(input, Chan::deep ? launch.group_inputs : 1, Chan::inputs)
  LOOP(row, Rows::loops ? work.rows->taps : 1, Rows::taps)
  LOOP(column, Columns::loops ? work.columns->taps : 1, Columns::taps)
  work.add({slice, input, row, column});

  if constexpr (Bias::present) {
    const auto* bias = static_cast<const typename Bias::Element*>(launch.bias);
    UNROLL(i, Work::RUN) {
      const Real term = widen(bias[(work.at.channel + i % Work::OUTPUTS) * launch.bias_stride]);
      UNROLL(y, Work::ROWS) work.sums[y][i] += term;
    }
  }
  if constexpr (Residual::present) {
    typename Work::template Tile<Residual>(launch.residual, launch.residual_strides, work.at)
        .add_to(work.sums, Real(launch.beta ? launch.beta : 1));
  }
  typename Y::Element results[Work::ROWS][Work::RUN];
  UNROLL(y, Work::ROWS) UNROLL(i, Work::RUN) {
    results[y][i] = convert<typename Y::Element>(Activation::apply(nullptr, work.sums[y][i]));
  }
  typename Work::template Tile<Y>(launch.y, launch.y_strides, work.at).write(results);
}
