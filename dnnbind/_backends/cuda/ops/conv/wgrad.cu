// The filter's gradient with scalar multiply-adds, for groups of few channels and any strides.
//
// A *pair* is an output channel with one input channel of its group; a depthwise layer has one per
// channel. A thread accumulates a tile of taps for a few pairs in registers, over a strided share
// of the tiles of `dy`. The block then adds up its threads' sums in a fixed order. If several
// blocks split the tiles of `dy`, each writes a partial gradient, and a reduction follows. There
// are no atomics, so the bits repeat.

// ---- Launch parameters.

struct Launch {
  const void *x, *dy;
  void* dw;
  int64 pairs, tiles, tiles_per_split;
  int64 split_stride;  // between partial gradients, which are not rounded; 0 if `dw` is final
  int64 row_taps, column_taps;
  Count column_tap_tiles, row_tap_tiles, depth_taps, sets;  // a block's index; then its split
  Count column_tiles, row_tiles, slices;                    // a tile's index; then its image
  Count group_inputs, group_outputs;
  Extent depth, rows, columns;
  int64 depth_stride, depth_dilation;
  Strides x_strides, dy_strides, dw_strides;
};

// ---- Loads.

// A position along one axis, moved inside the tensor so that no load needs a predicate.
template <class Index> struct Clamped {
  Index offset;
  uint32 mask;  // all ones, or 0 if the position was outside

  Clamped() = default;
  __device__ Clamped(Index position, Index size, Index stride) {
    const Index inside = min(max(position, Index(0)), size - 1);
    offset = inside * stride;
    mask = inside == position ? ~0u : 0;
    asm("" : "+r"(mask));  // or the compiler makes predicates of the masks, and runs out of them
  }
};

// Keeps the compiler from redoing a row's 64-bit address arithmetic for each of its columns.
template <class T> __device__ const T* opaque(const T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Loads a vector and widens it. A `mask` of 0 gives zeros.
template <class T, int WIDTH>
__device__ void read_masked(Wide<T> (&values)[WIDTH], const T* first, uint32 mask) {
  constexpr int BYTES = WIDTH * sizeof(T), WORDS = (BYTES + 3) / 4;
  Chunk<uint32, WORDS> words;
  if constexpr (BYTES == 2) words.at[0] = *reinterpret_cast<const uint16*>(first);
  if constexpr (BYTES >= 4) words = read_chunk<WORDS>(reinterpret_cast<const uint32*>(first));
  UNROLL(i, WORDS) words.at[i] &= mask;
  UNROLL(e, WIDTH) {
    if constexpr (is_same<T, bfloat16>) {
      values[e] = __uint_as_float(e % 2 ? words.at[e / 2] & 0xffff0000 : words.at[e / 2] << 16);
    } else {
      T value;
      memcpy(&value, reinterpret_cast<const char*>(&words) + e * sizeof(T), sizeof(T));
      values[e] = widen(value);
    }
  }
}

// ---- The kernel.

// LANES adjacent threads take adjacent vectors of WIDTH pairs.
template <class T, class Index, class Rows, class Columns, int WIDTH, int LANES, int BLOCK>
struct Gradient {
  using Real = Wide<T>;
  static constexpr int SUMS = Rows::taps * Columns::taps * WIDTH;

  const Launch& launch;
  Index tap_column, tap_row, tap_slice, first_pair, split;
  const T *x, *dy;  // at the thread's channels
  Real sums[Rows::taps][Columns::taps][WIDTH] = {};

  __device__ Gradient(const Launch& launch) : launch(launch) {
    // Adjacent blocks take the taps of the same tiles, whose loads meet in the cache.
    split = blockIdx.x;
    tap_column = launch.column_tap_tiles.take(split) * Columns::taps;
    tap_row = launch.row_tap_tiles.take(split) * Rows::taps;
    tap_slice = launch.depth_taps.take(split);
    first_pair = launch.sets.take(split) * (LANES * WIDTH);
    // A surplus lane repeats the last pairs.
    const Index lane = threadIdx.x % LANES;
    Index output = min(first_pair + lane * WIDTH, Index(launch.pairs) - WIDTH);
    const Index input = launch.group_inputs.take(output);
    Index group = output;
    launch.group_outputs.take(group);
    const Index channel = group * Index(launch.group_inputs.size) + input;
    x = static_cast<const T*>(launch.x) + channel * launch.x_strides.channel;
    dy = static_cast<const T*>(launch.dy) + output * launch.dy_strides.channel;
  }

  // Returns where the inputs under a tile begin, along one axis.
  __device__ static Index start(const Extent& extent, Index output, Index stride, Index tap,
                                Index dilation) {
    return Index(extent.origin) + output * stride + tap * dilation;
  }

  __device__ void add(Index tile) {
    using At = Clamped<Index>;
    const Index column = launch.column_tiles.take(tile) * Columns::outputs;
    const Index row = launch.row_tiles.take(tile) * Rows::outputs;
    const Index slice = launch.slices.take(tile), image = tile;
    const Strides &x_strides = launch.x_strides, &dy_strides = launch.dy_strides;

    bool exists[Rows::outputs][Columns::outputs];
    Real factors[Rows::outputs][Columns::outputs][WIDTH];
    const Index dy_plane = image * Index(dy_strides.image) + slice * Index(dy_strides.slice);
    UNROLL(i, Rows::outputs) UNROLL(j, Columns::outputs) {
      const At down(row + i, launch.rows.outputs, dy_strides.row);
      const At across(column + j, launch.columns.outputs, dy_strides.column);
      exists[i][j] = (i == 0 || row + i < Index(launch.rows.outputs)) &&
                     (j == 0 || column + j < Index(launch.columns.outputs));
      read_masked(factors[i][j], opaque(dy + (dy_plane + down.offset)) + across.offset, ~0u);
    }

    const At front(
        start(launch.depth, slice, launch.depth_stride, tap_slice, launch.depth_dilation),
        launch.depth.inputs, x_strides.slice);
    const Index top = start(launch.rows, row, Rows::stride, tap_row, Rows::dilation);
    const Index left =
        start(launch.columns, column, Columns::stride, tap_column, Columns::dilation);
    const Index x_plane = image * Index(x_strides.image) + front.offset;
    At columns[Columns::reads];
    UNROLL(j, Columns::reads) {
      columns[j] = At(left + Columns::position_of(j), launch.columns.inputs, x_strides.column);
    }
    UNROLL(read, Rows::reads) {
      const At down(top + Rows::position_of(read), launch.rows.inputs, x_strides.row);
      const T* first = opaque(x + (x_plane + down.offset));
      Real inputs[Columns::reads][WIDTH];
      UNROLL(j, Columns::reads) {
        read_masked(inputs[j], first + columns[j].offset, front.mask & down.mask & columns[j].mask);
      }
      UNROLL(i, Rows::outputs) {
        const int r = Rows::tap_of(read, i);
        if (r < 0) continue;
        UNROLL(j, Columns::outputs) UNROLL(s, Columns::taps) UNROLL(e, WIDTH) {
          // An output past the edge must not add 0 * x, as x may be infinite.
          const Real sum = fma(inputs[Columns::read_of(j, s)][e], factors[i][j][e], sums[r][s][e]);
          sums[r][s][e] = exists[i][j] ? sum : sums[r][s][e];
        }
      }
    }
  }

  // Reduces over the threads of each lane: by warp shuffles, then through shared memory.
  __device__ void store() {
    __shared__ Real of_warp[BLOCK / 32][LANES * SUMS];
    UNROLL(r, Rows::taps) UNROLL(s, Columns::taps) UNROLL(e, WIDTH) {
      Real sum = sums[r][s][e];
#pragma unroll
      for (int lanes = LANES; lanes < 32; lanes *= 2) sum += shuffled(sum, lanes);
      const int lane = threadIdx.x % 32, tap = r * Columns::taps + s;
      if (lane < LANES) of_warp[threadIdx.x / 32][(tap * WIDTH + e) * LANES + lane] = sum;
    }
    __syncthreads();
#pragma unroll 1
    for (uint32 i = threadIdx.x; i < LANES * SUMS; i += BLOCK) {
      Real total = of_warp[0][i];
      UNROLL(warp, BLOCK / 32 - 1) total += of_warp[warp + 1][i];
      const uint32 tap = i / (LANES * WIDTH);
      const Index r = tap_row + tap / Columns::taps, s = tap_column + tap % Columns::taps;
      Index output = first_pair + i % LANES * WIDTH + i / LANES % WIDTH;
      if (output >= launch.pairs || r >= launch.row_taps || s >= launch.column_taps) continue;
      const Index input = launch.group_inputs.take(output);
      const Strides& strides = launch.dw_strides;
      const int64 offset = split * launch.split_stride + output * strides.image +
                           input * strides.channel + tap_slice * strides.slice + r * strides.row +
                           s * strides.column;
      if (launch.split_stride) {
        static_cast<Real*>(launch.dw)[offset] = total;
      } else {
        static_cast<T*>(launch.dw)[offset] = convert<T>(total);
      }
    }
  }
};

template <class T, class Index, class Rows, class Columns, int WIDTH, int LANES, int BLOCK,
          int MIN_BLOCKS>
__global__ __launch_bounds__(BLOCK, MIN_BLOCKS) void wgrad(const __grid_constant__ Launch launch) {
  wait_for_prior_grid();
  Gradient<T, Index, Rows, Columns, WIDTH, LANES, BLOCK> work(launch);
  const Index first = work.split * Index(launch.tiles_per_split);
  const Index end = first + min(Index(launch.tiles_per_split), Index(launch.tiles) - first);
#pragma unroll 1
  for (Index tile = first + threadIdx.x / LANES; tile < end; tile += BLOCK / LANES) {
    work.add(tile);
  }
  work.store();
}
