// A network's first layer on tensor cores: half data, at most four channels, and many filters.
//
// A pixel is padded to four channels, which is exactly one lane's fragment of an m16n8k16 MMA: each
// MMA sums four taps for 8 pixels of a row and 16 filters. The kernel is persistent: a block keeps
// its filters in shared memory and loops over tiles, prefetching the next tile's pixels into
// registers while it multiplies.

// ---- Compile-time parameters.

// A tile's extent along one axis, the rows or the columns: its outputs and the inputs they read.
template <int OUTPUTS, int TAPS, int STRIDE, int DILATION> struct Patch {
  static constexpr int outputs = OUTPUTS, taps = TAPS, stride = STRIDE, dilation = DILATION;
  static constexpr int reads = (OUTPUTS - 1) * STRIDE + (TAPS - 1) * DILATION + 1;
};

// Which axis of the result is contiguous, so that a lane can store a vector along it.
enum Neighbours { NONE, FILTERS_OF_A_PIXEL, PIXELS_OF_A_FILTER };

// ---- Launch parameters.

struct Launch {
  const uint16 *x, *w;
  const void *bias, *residual;
  void* y;
  int64 filters, tiles;
  int64 blocks_per_set;  // how many blocks share the tiles of one set of filters
  Count sets, across, down;
  Extent rows, columns;
  Strides x_strides, w_strides, residual_strides, y_strides;
  int64 bias_stride;
};

// ---- Tensor cores.

using Pixel = Chunk<uint32, 2>;

// Lane 4 * g + t supplies tap t of pixel g, and tap t of the filters g and g + 8: channels 0-1 of
// both, then channels 2-3. It accumulates those two filters for the pixels 2 * t and 2 * t + 1.
template <class T>
__device__ void multiply(float (&sums)[4], Chunk<uint32, 4> filters, Pixel pixel) {
#define MMA(type) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(filters.at[0]), "r"(filters.at[1]), "r"(filters.at[2]), "r"(filters.at[3]), \
        "r"(pixel.at[0]), "r"(pixel.at[1]))
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, float16>) MMA("f16"); else MMA("bf16");
#endif
}

// ---- Loads.

template <class Index>
__device__ Index offset_of(const Strides& strides, Index image, Index row, Index column) {
  return image * Index(strides.image) + row * Index(strides.row) + column * Index(strides.column);
}

struct PixelRef { const uint16* at; bool exists; };

// A thread's part of a 2-D array of pixels, on its way to shared memory: one column, and every
// ROW_STEP-th row. The channels are packed only in `store`, so nothing stalls on the loads earlier.
template <int ROWS, int COLUMNS, int ROW_STEP, int CHANNELS> struct Prefetch {
  static constexpr int COUNT = (ROWS + ROW_STEP - 1) / ROW_STEP;
  const int row = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;
  uint32 values[COUNT][4] = {};

  __device__ bool has(int i) const { return row < min(ROW_STEP, ROWS - i * ROW_STEP); }

  // `find` maps a row to the thread's pixel in it. A pixel that does not exist reads as zeros.
  template <class Find> __device__ void read(int64 channel_stride, Find find) {
    UNROLL(i, COUNT) {
      const PixelRef found = find(row + i * ROW_STEP);
      UNROLL(c, CHANNELS) values[i][c] = has(i) && found.exists ? found.at[c * channel_stride] : 0;
    }
  }

  // `put` takes a row, relative to the thread's first, and that row's pixel.
  template <class Put> __device__ void store(Put put) const {
    UNROLL(i, COUNT) {
      const auto& v = values[i];
      if (has(i)) put(i * ROW_STEP, Pixel{{v[0] | v[1] << 16, v[2] | v[3] << 16}});
    }
  }
};

// ---- The kernel.

// A block has 32 or 64 FILTERS, permuted across the MMAs so that each lane ends up with a RUN of
// consecutive filters. A filter row is padded with zeros to SLOTS taps.
template <class T, class Index, class Rows, class Columns, int SLOTS, int CHANNELS, int FILTERS,
          class Bias, bool RESIDUAL, Neighbours NEIGHBOURS, class Activation, int MIN_BLOCKS>
__global__ void __launch_bounds__(THREADS, MIN_BLOCKS) stem(const Launch launch) {
  wait_for_prior_grid();
  constexpr int K_STEPS = (Rows::taps * SLOTS + 3) / 4;
  constexpr int MMAS = FILTERS / 16, RUN = FILTERS / 8;
  constexpr int ROWS = Rows::outputs / (THREADS / 32);  // of a warp
  static_assert(Columns::outputs == 16 && Columns::reads <= THREADS && K_STEPS * 4 <= THREADS);

  // Each lane's filter fragment for each MMA. The padding avoids bank conflicts on the stores.
  __shared__ Chunk<uint32, 4> weights[K_STEPS][MMAS * 32 + 4];
  __shared__ Pixel patch[Rows::reads][Columns::reads];
  __shared__ alignas(16) float biases[FILTERS];

  Index tile = blockIdx.x;
  const Index first_filter = launch.sets.take(tile) * FILTERS;
  const int filters = min(Index(launch.filters) - first_filter, Index(FILTERS));

  struct TileOrigin { Index image, row, column; };
  const auto origin_of = [&](Index at) {
    const Index column = launch.across.take(at) * Columns::outputs;
    const Index row = launch.down.take(at) * Rows::outputs;
    return TileOrigin{at, row, column};
  };

  Prefetch<Rows::reads, Columns::reads, THREADS / Columns::reads, CHANNELS> next;
  const auto fetch = [&](Index at) {
    const TileOrigin from = origin_of(at);
    const Index top = Index(launch.rows.origin) + from.row * Rows::stride;
    const Index column = Index(launch.columns.origin) + from.column * Columns::stride + next.column;
    const Index height = 0 <= column && column < launch.columns.inputs ? launch.rows.inputs : 0;
    const uint16* first =
        launch.x + offset_of<int64>(launch.x_strides, from.image, top + next.row, column);
    next.read(launch.x_strides.channel, [&](int row) {
      const bool inside = 0 <= top + row && top + row < height;
      return PixelRef{first + (row - next.row) * launch.x_strides.row, inside};
    });
  };
  fetch(tile);

  // ROW_STEP is a power of two, so a filter's `word_of` is that of the thread's first row plus that
  // of the distance from there: the two have no bits in common.
  constexpr int FITTING = THREADS / (K_STEPS * 4);
  constexpr int ROW_STEP =
      FITTING >= 16 ? 16 : FITTING >= 8 ? 8 : FITTING >= 4 ? 4 : FITTING / 2 + 1;
  Prefetch<FILTERS, K_STEPS * 4, ROW_STEP, CHANNELS> staged;
  const int tap = staged.column;
  const auto exists = [](int at) { return at / SLOTS < Rows::taps && at % SLOTS < Columns::taps; };
  staged.read(launch.w_strides.channel, [&](int k) {  // surplus filters are never stored
    const Index filter = first_filter + min(k, filters - 1), at = exists(tap) ? tap : 0;
    const Index offset = offset_of(launch.w_strides, filter, at / SLOTS, at % SLOTS);
    return PixelRef{launch.w + offset, exists(tap)};
  });
  if (threadIdx.x < FILTERS) {
    float bias = 0;
    if constexpr (!is_same<Bias, void>) {
      const Bias* all = static_cast<const Bias*>(launch.bias);
      if (threadIdx.x < filters)
        bias = widen(all[(first_filter + threadIdx.x) * launch.bias_stride]);
    }
    biases[threadIdx.x] = bias;
  }
  const auto word_of = [](int k) { return k % RUN / 2 * 128 + k / RUN * 16 + k % 2; };
  staged.store([&](int k, Pixel pixel) {
    uint32* words = reinterpret_cast<uint32*>(&weights[tap / 4][tap % 4]) + word_of(staged.row);
    words[word_of(k)] = pixel.at[0], words[word_of(k) + 2] = pixel.at[1];
  });

  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, top = threadIdx.x / 32 * ROWS;
  // The output column of the n-th pixel in the MMAs for one half of a row.
  const auto column_of = [](int half, int n) {
    return NEIGHBOURS == PIXELS_OF_A_FILTER ? n / 2 * 4 + half * 2 + n % 2 : half * 8 + n;
  };
  for (; tile < Index(launch.tiles); tile += Index(launch.blocks_per_set)) {
    next.store([&](int row, Pixel pixel) { patch[next.row + row][next.column] = pixel; });
    __syncthreads();
    if (tile + Index(launch.blocks_per_set) < Index(launch.tiles))
      fetch(tile + Index(launch.blocks_per_set));

    float sums[ROWS][2][MMAS][4];  // for the two halves of a row
    UNROLL(r, ROWS) UNROLL(half, 2) UNROLL(p, MMAS) UNROLL(i, 4) {
      sums[r][half][p][i] = biases[g * RUN + p * 2 + i / 2];
    }
    const Pixel* first =
        patch[top * Rows::stride] + column_of(0, g) * Columns::stride + t * Columns::dilation;
    UNROLL(step, K_STEPS) {
      // If a k-step stays in one filter row, the compiler shares loads among a warp's rows.
      const auto from_first = [&](int i) {
        const int row = (step * 4 + i) / SLOTS, column = (step * 4 + i) % SLOTS - i;
        return row * Rows::dilation * Columns::reads + column * Columns::dilation;
      };
      int offset = from_first(0);
      bool wanted = true;  // a padding tap must not load a pixel: 0 * NaN is NaN
      UNROLL(i, 4) {
        if (t == i) offset = from_first(i), wanted = exists(step * 4 + i);
      }
      Pixel pixels[ROWS][2] = {};
      UNROLL(r, ROWS) UNROLL(half, 2) {
        const int pixel_at =
            r * Rows::stride * Columns::reads + column_of(half, 0) * Columns::stride;
        if (wanted) pixels[r][half] = first[offset + pixel_at];
      }
      UNROLL(p, MMAS) {
        const auto fragment = weights[step][p * 32 + lane];
        UNROLL(r, ROWS) UNROLL(half, 2) multiply<T>(sums[r][half][p], fragment, pixels[r][half]);
      }
    }
    __syncthreads();

    const TileOrigin to = origin_of(tile);
    constexpr int WIDE = NEIGHBOURS == FILTERS_OF_A_PIXEL ? RUN : 1;
    constexpr int LONG = NEIGHBOURS == PIXELS_OF_A_FILTER ? 4 : 1;
    UNROLL(r, ROWS) UNROLL(j, 4 / LONG) UNROLL(f, RUN / WIDE) {
      const Index row = to.row + top + r, column = to.column + column_of(j / 2, t * 2 + j % 2);
      const bool wanted = row < Index(launch.rows.outputs) &&
                          column < Index(launch.columns.outputs) && g * RUN + f < filters;
      const auto offset_in = [&](const Strides& strides) {
        const Index channel =
            (first_filter + g * RUN + f) * (WIDE > 1 ? 1 : Index(strides.channel));
        return offset_of(strides, to.image, row, column) + channel;
      };
      Chunk<T, WIDE * LONG> values = {};
      if (RESIDUAL && wanted) {
        const T* residual = static_cast<const T*>(launch.residual);
        values = read_chunk<WIDE * LONG>(residual + offset_in(launch.residual_strides));
      }
      UNROLL(i, WIDE * LONG) {
        const int pixel = j + i % LONG, filter = f + i % WIDE;
        float sum = sums[r][pixel / 2][filter / 2][filter % 2 * 2 + pixel % 2];
        if (RESIDUAL) sum += widen(values.at[i]);
        values.at[i] = convert<T>(Activation::apply(nullptr, sum));
      }
      if (wanted) write_chunk(static_cast<T*>(launch.y) + offset_in(launch.y_strides), values);
    }
  }
}
