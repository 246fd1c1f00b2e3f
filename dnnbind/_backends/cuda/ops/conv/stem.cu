// A network's first layer on tensor cores: half data, at most four channels, and many filters.
//
// A pixel is padded to four channels, which is just what a thread gives to one matrix product: the
// product sums four taps for 8 pixels of a row and 16 filters. A block keeps its filters in shared
// memory, and goes from tile to tile. It reads the next tile's pixels while it multiplies.

// ---- What a kernel is compiled for.

// How a tile lies over the input, down the rows or along the columns.
template <int OUTPUTS, int TAPS, int STRIDE, int DILATION> struct Span {
  static constexpr int outputs = OUTPUTS, taps = TAPS, stride = STRIDE, dilation = DILATION;
  static constexpr int reads = (OUTPUTS - 1) * STRIDE + (TAPS - 1) * DILATION + 1;
};

// What lies side by side in the result, so that a lane stores several values at once.
enum Neighbours { NONE, FILTERS_OF_A_PIXEL, PIXELS_OF_A_FILTER };

// ---- What it is launched with.

// A filter is an image here.
struct Strides {
  int64 image, channel, row, column;

  template <class Index> __device__ Index to(Index n, Index down, Index across) const {
    return n * Index(image) + down * Index(row) + across * Index(column);
  }
};

struct Extent { int64 inputs, outputs, origin; };  // the first window begins at `origin`

struct Launch {
  const uint16 *x, *w;
  const void *bias, *residual;
  void* y;
  int64 filters, tiles;
  int64 walkers;  // the blocks that share the tiles, for each set of filters
  Count sets, across, down;
  Extent rows, columns;
  Strides x_steps, w_steps, residual_steps, y_steps;
  int64 bias_step;
};

// ---- Tensor cores.

using Pixel = Chunk<uint32, 2>;

// Lane 4 * g + t gives tap t of pixel g, and of the filters g and g + 8: their first halves, then
// their second. Its sums are those filters', each for the pixels 2 * t and 2 * t + 1.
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

// ---- Reading.

struct Found { const uint16* at; bool exists; };

// A thread's share of a table of pixels: one column, and every ROUND-th row. The values stay
// unpacked until they are stored, so that nothing waits for the reads before.
template <int ROWS, int COLUMNS, int ROUND, int CHANNELS> struct Share {
  static constexpr int COUNT = (ROWS + ROUND - 1) / ROUND;
  const int row = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;
  uint32 values[COUNT][4] = {};

  __device__ bool has(int i) const { return row < min(ROUND, ROWS - i * ROUND); }

  // `find` takes a row, and gives the thread's pixel there. One that does not exist is zeros.
  template <class Find> __device__ void read(int64 channel_step, Find find) {
    UNROLL(i, COUNT) {
      const Found found = find(row + i * ROUND);
      UNROLL(c, CHANNELS) values[i][c] = has(i) && found.exists ? found.at[c * channel_step] : 0;
    }
  }

  // `put` takes how many rows a pixel lies below the thread's first, and the pixel.
  template <class Put> __device__ void store(Put put) const {
    UNROLL(i, COUNT) {
      const auto& v = values[i];
      if (has(i)) put(i * ROUND, Pixel{{v[0] | v[1] << 16, v[2] | v[3] << 16}});
    }
  }
};

// ---- The kernel.

// A block has 32 or 64 FILTERS. They are dealt out to the products so that a lane ends up with a
// RUN of neighbours. A row of a filter takes up SLOTS taps, of which any extra ones are zeros.
template <class T, class Index, class Rows, class Columns, int SLOTS, int CHANNELS, int FILTERS,
          class Bias, bool RESIDUAL, Neighbours NEIGHBOURS, class Activation, int RESIDENT>
__global__ void __launch_bounds__(THREADS, RESIDENT) stem(const Launch launch) {
  constexpr int STEPS = (Rows::taps * SLOTS + 3) / 4;
  constexpr int PRODUCTS = FILTERS / 16, RUN = FILTERS / 8;
  constexpr int ROWS = Rows::outputs / (THREADS / 32);  // of a warp
  static_assert(Columns::outputs == 16 && Columns::reads <= THREADS && STEPS * 4 <= THREADS);

  // Each lane's weights for each product. The spare ones spread a warp's stores over the banks.
  __shared__ Chunk<uint32, 4> weights[STEPS][PRODUCTS * 32 + 4];
  __shared__ Pixel patch[Rows::reads][Columns::reads];
  __shared__ alignas(16) float biases[FILTERS];

  Index tile = blockIdx.x;
  const Index first_filter = launch.sets.take(tile) * FILTERS;
  const int filters = min(Index(launch.filters) - first_filter, Index(FILTERS));

  struct Corner { Index image, row, column; };
  const auto corner = [&](Index at) {
    const Index column = launch.across.take(at) * Columns::outputs;
    const Index row = launch.down.take(at) * Rows::outputs;
    return Corner{at, row, column};
  };

  Share<Rows::reads, Columns::reads, THREADS / Columns::reads, CHANNELS> next;
  const auto fetch = [&](Index at) {
    const Corner from = corner(at);
    const Index top = Index(launch.rows.origin) + from.row * Rows::stride;
    const Index column = Index(launch.columns.origin) + from.column * Columns::stride + next.column;
    const Index height = 0 <= column && column < launch.columns.inputs ? launch.rows.inputs : 0;
    const uint16* first = launch.x + launch.x_steps.to<int64>(from.image, top + next.row, column);
    next.read(launch.x_steps.channel, [&](int row) {
      const bool inside = 0 <= top + row && top + row < height;
      return Found{first + (row - next.row) * launch.x_steps.row, inside};
    });
  };
  fetch(tile);

  // The rounds are a power of two, so the places of a filter's bits add up.
  constexpr int FITTING = THREADS / (STEPS * 4);
  constexpr int ROUND = FITTING >= 16 ? 16 : FITTING >= 8 ? 8 : FITTING >= 4 ? 4 : FITTING / 2 + 1;
  Share<FILTERS, STEPS * 4, ROUND, CHANNELS> own;
  const int tap = own.column;
  const auto exists = [](int at) { return at / SLOTS < Rows::taps && at % SLOTS < Columns::taps; };
  own.read(launch.w_steps.channel, [&](int k) {  // past the last filter, nothing will be stored
    const Index filter = first_filter + min(k, filters - 1), at = exists(tap) ? tap : 0;
    return Found{launch.w + launch.w_steps.to(filter, at / SLOTS, at % SLOTS), exists(tap)};
  });
  if (threadIdx.x < FILTERS) {
    float bias = 0;
    if constexpr (!is_same<Bias, void>) {
      const Bias* all = static_cast<const Bias*>(launch.bias);
      if (threadIdx.x < filters) bias = widen(all[(first_filter + threadIdx.x) * launch.bias_step]);
    }
    biases[threadIdx.x] = bias;
  }
  const auto dealt = [](int k) { return k % RUN / 2 * 128 + k / RUN * 16 + k % 2; };
  own.store([&](int k, Pixel pixel) {
    uint32* words = reinterpret_cast<uint32*>(&weights[tap / 4][tap % 4]) + dealt(own.row);
    words[dealt(k)] = pixel.at[0], words[dealt(k) + 2] = pixel.at[1];
  });

  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, top = threadIdx.x / 32 * ROWS;
  // The column of the n-th pixel in the products of one half of a row.
  const auto column_of = [](int half, int n) {
    return NEIGHBOURS == PIXELS_OF_A_FILTER ? n / 2 * 4 + half * 2 + n % 2 : half * 8 + n;
  };
  for (; tile < Index(launch.tiles); tile += Index(launch.walkers)) {
    next.store([&](int row, Pixel pixel) { patch[next.row + row][next.column] = pixel; });
    __syncthreads();
    if (tile + Index(launch.walkers) < Index(launch.tiles)) fetch(tile + Index(launch.walkers));

    float sums[ROWS][2][PRODUCTS][4];  // for the two halves of a row
    UNROLL(r, ROWS) UNROLL(half, 2) UNROLL(p, PRODUCTS) UNROLL(i, 4) {
      sums[r][half][p][i] = biases[g * RUN + p * 2 + i / 2];
    }
    const Pixel* first =
        patch[top * Rows::stride] + column_of(0, g) * Columns::stride + t * Columns::dilation;
    UNROLL(step, STEPS) {
      // Where a step keeps to one row of the filter, the compiler shares reads among a warp's rows.
      const auto from_first = [&](int i) {
        const int row = (step * 4 + i) / SLOTS, column = (step * 4 + i) % SLOTS - i;
        return row * Rows::dilation * Columns::reads + column * Columns::dilation;
      };
      int offset = from_first(0);
      bool wanted = true;  // a zero for a tap that does not exist must meet no NaN
      UNROLL(i, 4) {
        if (t == i) offset = from_first(i), wanted = exists(step * 4 + i);
      }
      Pixel pixels[ROWS][2] = {};
      UNROLL(r, ROWS) UNROLL(half, 2) {
        const int place = r * Rows::stride * Columns::reads + column_of(half, 0) * Columns::stride;
        if (wanted) pixels[r][half] = first[offset + place];
      }
      UNROLL(p, PRODUCTS) {
        const auto sixteen = weights[step][p * 32 + lane];
        UNROLL(r, ROWS) UNROLL(half, 2) multiply<T>(sums[r][half][p], sixteen, pixels[r][half]);
      }
    }
    __syncthreads();

    const Corner to = corner(tile);
    constexpr int WIDE = NEIGHBOURS == FILTERS_OF_A_PIXEL ? RUN : 1;
    constexpr int LONG = NEIGHBOURS == PIXELS_OF_A_FILTER ? 4 : 1;
    UNROLL(r, ROWS) UNROLL(j, 4 / LONG) UNROLL(f, RUN / WIDE) {
      const Index row = to.row + top + r, column = to.column + column_of(j / 2, t * 2 + j % 2);
      const bool wanted = row < Index(launch.rows.outputs) &&
                          column < Index(launch.columns.outputs) && g * RUN + f < filters;
      const auto place = [&](const Strides& steps) {
        const Index channel = (first_filter + g * RUN + f) * (WIDE > 1 ? 1 : Index(steps.channel));
        return steps.to(to.image, row, column) + channel;
      };
      Chunk<T, WIDE * LONG> values = {};
      if (RESIDUAL && wanted) {
        const T* residual = static_cast<const T*>(launch.residual);
        values = read_chunk<WIDE * LONG>(residual + place(launch.residual_steps));
      }
      UNROLL(i, WIDE * LONG) {
        const int pixel = j + i % LONG, filter = f + i % WIDE;
        float sum = sums[r][pixel / 2][filter / 2][filter % 2 * 2 + pixel % 2];
        if (RESIDUAL) sum += widen(values.at[i]);
        values.at[i] = convert<T>(Activation::apply(nullptr, sum));
      }
      if (wanted) write_chunk(static_cast<T*>(launch.y) + place(launch.y_steps), values);
    }
  }
}
