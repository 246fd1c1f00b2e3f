// A dense layer with any activation and an optional gate, for products that are thin or small: the
// first are bound by memory, and the second by latency. It needs Ampere.
//
// A block computes one tile. Its inputs come through a ring of stages in shared memory, filled by
// cp.async. The sums start as the bias plus the residual, so that all global loads overlap. The
// columns are permuted across the MMAs, so that a lane can store a vector from its registers.
//
// A forward convolution is the same product as an implicit GEMM: only the addresses of x differ.

// ---- Compile-time parameters.

// A block's warps form a grid of DOWN x ACROSS x SPLITS, of which the last axis divides the DEPTH
// of a stage. BLOCKS of them must fit an SM's registers. CACHES_X and CACHES_W read that operand
// through L1.
template <int ROWS_, int COLUMNS_, int DEPTH_, int DOWN_, int ACROSS_, int SPLITS_, int STAGES_,
          int BLOCKS_, bool CACHES_X_, bool CACHES_W_>
struct Tile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = DEPTH_;
  static constexpr int DOWN = DOWN_, ACROSS = ACROSS_, SPLITS = SPLITS_;
  static constexpr int STAGES = STAGES_, BLOCKS = BLOCKS_, THREADS = 32 * DOWN * ACROSS * SPLITS;
  static constexpr bool CACHES_X = CACHES_X_, CACHES_W = CACHES_W_;
  static constexpr int WARP_ROWS = ROWS / DOWN, WARP_COLUMNS = COLUMNS / ACROSS;
  // A lane's sums come in *runs* of adjacent columns. Those of four lanes make a *group*.
  static constexpr int RUN = WARP_COLUMNS % 32 ? 4 : 8, GROUP = 4 * RUN;
  static constexpr int GROUPS = WARP_COLUMNS / GROUP, LINES = WARP_ROWS / 8;
  static_assert(WARP_ROWS % 16 == 0 && WARP_COLUMNS % GROUP == 0 && DEPTH % (16 * SPLITS) == 0);
  static_assert(DEPTH >= 32 && (DEPTH & (DEPTH - 1)) == 0 && STAGES >= 2);
};

// The elements of 16 bytes and of a cache line, and how much of a row of w is prefetched.
constexpr int CHUNK = 8, CACHE_LINE = 64, PREFETCHED = 4096;

// ---- Launch parameters.

struct Launch {
  const uint16 *x, *w;
  const void *bias, *residual;
  const uint16* gate;
  void* result;
  int64 rows, columns, depth, gate_rows;
  // Offsets within a tile's rows must fit 32 bits.
  int64 x_pitch, w_pitch, residual_pitch, gate_pitch, result_pitch;
  Count column_tiles;
  Count repeats;  // how many consecutive rows of x share a row of the gate
};

// A spatial axis of a convolution. An output's tap reads the input at
// `origin + output * stride + tap * dilation`. A flipped filter has a negative dilation.
struct WindowAxis {
  Count outputs;
  int64 inputs, origin, stride, dilation, pitch;
};

// A row of the implicit matrix is an image and an output pixel, and a column a tap and a channel.
// All offsets in x must fit 32 bits, and the padded sizes 30.
struct ConvLaunch {
  Launch product;  // whose x_pitch is that of the images
  Count channels, taps_across;
  WindowAxis down, across;
};

// ---- PTX. Shared memory is addressed by its 32-bit offsets.

#if __CUDA_ARCH__ >= 800
#define AMPERE_ASM(...) asm volatile(__VA_ARGS__)
#else
#define AMPERE_ASM(...)
#endif

// Copies WIDTH elements, or writes zeros and reads nothing. Only a single element is synchronous.
template <int WIDTH, bool CACHED>
__device__ void copy_async(uint32 target, const uint16* source, bool exists) {
  if constexpr (WIDTH == 1) {
    AMPERE_ASM("st.shared.b16 [%0], %1;" ::"r"(target), "h"(uint16(exists ? *source : 0)));
  } else if constexpr (WIDTH == CHUNK && !CACHED) {
    AMPERE_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(exists ? 16 : 0));
  } else {
    AMPERE_ASM("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
               "n"(2 * WIDTH), "r"(exists ? 2 * WIDTH : 0));
  }
}

__device__ void commit_copies() { AMPERE_ASM("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> __device__ void wait_for_copies() {
  AMPERE_ASM("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

__device__ void prefetch_to_l2(const void* address) {
  AMPERE_ASM("prefetch.global.L2 [%0];" ::"l"(address));
}

// Lanes 8 * i to 8 * i + 7 address the rows of the i-th 8x8 matrix.
__device__ void load_matrices(uint32 (&matrices)[4], uint32 address) {
  AMPERE_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
             : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
             : "r"(address)
             : "memory");
}

// Lane 4 * g + t accumulates the columns 2 * t and 2 * t + 1, of the rows g and g + 8.
template <class T>
__device__ void multiply(float* upper, float* lower, const uint32 (&a)[4], const uint32* b) {
#define MMA(type) \
  AMPERE_ASM("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
             "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
             : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<T, float16>) MMA("f16"); else MMA("bf16");
}

// Ampere has no packed product of bfloat16, but adding -0 changes no value.
template <class T> __device__ void scale_pair(uint32& pair, uint32 factors) {
  if constexpr (is_same<T, float16>) {
    AMPERE_ASM("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  } else {
    AMPERE_ASM("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(factors), "r"(0x80008000u));
  }
}

// ---- Loads and stores.

// ROWS rows of a matrix, on their way through the stages. One ldmatrix reads four pairs of rows
// that are SPACING apart, and the swizzle puts those eight into different banks.
template <class Shape, int ROWS, int SPACING, int WIDTH, bool CACHED> struct Panel {
  static constexpr int ROW_BYTES = 2 * Shape::DEPTH, BYTES = ROWS * ROW_BYTES;
  static constexpr int CHUNKS = Shape::DEPTH / CHUNK, ROW_STEP = Shape::THREADS / CHUNKS;

  const uint16* corner;
  uint32 pitch;
  int height;  // the rows that the matrix has from the corner on

  __device__ static uint32 offset(uint32 row, uint32 chunk) {
    const uint32 pair = row / SPACING % 4, key = CHUNKS < 8 ? pair : 2 * pair + row % 2;
    return row * ROW_BYTES + 16 * (chunk ^ key);
  }

  // The offset of a thread's chunk in a later pass, a multiple of ROW_STEP rows down.
  __device__ static uint32 offset(uint32 row, uint32 chunk, int down) {
    return ROW_STEP % (4 * SPACING) ? offset(row + down, chunk)
                                    : offset(row, chunk) + down * ROW_BYTES;
  }

  __device__ Panel(const uint16* matrix, uint32 pitch, uint32 first_row, int rows)
      : corner(matrix + uint64(first_row) * pitch), pitch(pitch), height(rows - first_row) {}

  // Starts to copy the columns from `start` on. What lies outside the matrix becomes zeros.
  __device__ void fetch(uint32 target, int start, int depth) const {
    const uint32 row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
    const int column = start + chunk * CHUNK, rows_left = height - row;
    UNROLL(pass, (ROWS + ROW_STEP - 1) / ROW_STEP) {
      const int down = pass * ROW_STEP;
      if (down + ROW_STEP > ROWS && row + down >= ROWS) continue;
      const uint32 to = target + offset(row, chunk, down);
      const uint16* from = corner + ((row + down) * pitch + column);
      UNROLL(piece, CHUNK / WIDTH) {
        const int i = piece * WIDTH;
        copy_async<WIDTH, CACHED>(to + 2 * i, from + i, down < rows_left && column + i < depth);
      }
    }
  }
};

// A tile's rows of a dense layer's x.
template <class Shape, int WIDTH>
struct MatrixPanel : Panel<Shape, Shape::ROWS, 2, WIDTH, Shape::CACHES_X> {
  __device__ MatrixPanel(const Launch& launch, int first_row)
      : MatrixPanel::Panel(launch.x, launch.x_pitch, first_row, int(launch.rows)) {}
};

// A tile's rows of a convolution's implicit matrix. A chunk lies within one tap. Positions are
// unsigned, so that one comparison finds the padding on both sides.
template <class Shape> struct WindowPanel {
  using Layout = Panel<Shape, Shape::ROWS, 2, CHUNK, Shape::CACHES_X>;
  static constexpr int BYTES = Layout::BYTES, PASSES = Shape::ROWS / Layout::ROW_STEP;
  static constexpr uint32 OUTSIDE = 1u << 31;
  static_assert(Shape::ROWS % Layout::ROW_STEP == 0);

  const ConvLaunch& launch;
  // The position and the offset of the first tap, for each of this thread's rows.
  uint32 tops[PASSES], lefts[PASSES], corners[PASSES];

  __device__ static uint32 offset(uint32 row, uint32 chunk) { return Layout::offset(row, chunk); }

  __device__ WindowPanel(const ConvLaunch& launch, int first_row) : launch(launch) {
    const WindowAxis &down = launch.down, &across = launch.across;
    UNROLL(pass, PASSES) {
      const int row = first_row + threadIdx.x / Layout::CHUNKS + pass * Layout::ROW_STEP;
      int image = row;
      const uint32 left = across.outputs.take(image) * across.stride + across.origin;
      const uint32 top = down.outputs.take(image) * down.stride + down.origin;
      tops[pass] = row < int(launch.product.rows) ? top : OUTSIDE;
      lefts[pass] = left;
      corners[pass] = image * uint32(launch.product.x_pitch) + distance(top, left);
    }
  }

  __device__ uint32 distance(uint32 rows, uint32 columns) const {
    return rows * uint32(launch.down.pitch) + columns * uint32(launch.across.pitch);
  }

  // Starts to copy the columns from `start` on. The padding becomes zeros.
  __device__ void fetch(uint32 target, int start, int depth) const {
    const uint32 row = threadIdx.x / Layout::CHUNKS, chunk = threadIdx.x % Layout::CHUNKS;
    const int column = start + chunk * CHUNK;
    int tap = column;
    const uint32 channel = launch.channels.take(tap);
    const uint32 right = launch.taps_across.take(tap) * uint32(launch.across.dilation);
    const uint32 below = tap * uint32(launch.down.dilation);
    const uint32 further = distance(below, right) + channel;
    const uint32 height = column < depth ? launch.down.inputs : 0, width = launch.across.inputs;
    UNROLL(pass, PASSES) {
      const uint32 to = target + Layout::offset(row, chunk, pass * Layout::ROW_STEP);
      const bool exists = (tops[pass] + below < height) & (lefts[pass] + right < width);
      const uint16* from = launch.product.x + int32(corners[pass] + further);
      copy_async<CHUNK, Shape::CACHES_X>(to, from, exists);
    }
  }
};

__device__ uint32 bits_of(float x) { return __float_as_uint(x); }
template <class T> __device__ uint32 bits_of(T x) { return x.bits; }

// A run of an addend, or zeros. It stays packed until `at`, so that nothing stalls on it earlier.
template <class T, int RUN, bool VECTOR> struct Run {
  static constexpr int WORDS = VECTOR ? RUN * sizeof(T) / 4 : RUN;
  Chunk<uint32, WORDS> words = {};

  // Reads the first `count` elements, which are all or none if it is a VECTOR.
  __device__ void read(const T* first, int count) {
    if constexpr (VECTOR) {
      if (count > 0) words = read_chunk<WORDS>(reinterpret_cast<const uint32*>(first));
    } else {
      UNROLL(j, RUN) if (j < count) words.at[j] = bits_of(first[j]);
    }
  }
  __device__ float at(int j) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words.at[j]);
    else return widen(T{uint16(VECTOR ? words.at[j / 2] >> 16 * (j % 2) : words.at[j])});
  }
};

template <bool VECTOR, class Activation, class T, int RUN>
__device__ void write_run(T* first, int count, const float (&sums)[RUN]) {
  const auto result = [&](int j) { return Activation::apply(nullptr, sums[j]); };
  if constexpr (VECTOR) {
    Chunk<uint32, RUN / 2> pairs;
    UNROLL(j, RUN / 2) pairs.at[j] = pack<T>(result(2 * j), result(2 * j + 1));
    if (count > 0) write_chunk(reinterpret_cast<uint32*>(first), pairs);
  } else {
    UNROLL(j, RUN) if (j < count) first[j] = convert<T>(result(j));
  }
}

// ---- The kernels.

// A stage holds GATE_ROWS rows of the gate, which must cover any tile's rows, or none. x, w and the
// gate are read LOAD_WIDTH elements at a time. With VECTORS, the other operands have whole, aligned
// chunks.
//
// The dynamic shared memory holds as many stages as the depth fills, and later the splits' sums.
template <class T, class Bias, bool BIAS, bool RESIDUAL, int GATE_ROWS, class Activation,
          class Shape, int LOAD_WIDTH, bool VECTORS, class XPanel, class Source>
__device__ __forceinline__ void compute_tile(const Launch& launch, const Source& source_of_x) {
  constexpr int RUN = Shape::RUN, GROUP = Shape::GROUP, GROUPS = Shape::GROUPS;
  constexpr int LINES = Shape::LINES, SPLITS = Shape::SPLITS, STAGES = Shape::STAGES;
  using WPanel = Panel<Shape, Shape::COLUMNS, RUN, LOAD_WIDTH, Shape::CACHES_W>;
  using GatePanel = Panel<Shape, GATE_ROWS, 2, LOAD_WIDTH, false>;
  constexpr int W_START = XPanel::BYTES, GATE_START = W_START + WPanel::BYTES;
  constexpr int STAGE_BYTES = GATE_START + GatePanel::BYTES, ROW_BYTES = WPanel::ROW_BYTES;
  extern __shared__ Chunk<float, 4> memory[];

  const int rows = int(launch.rows), columns = int(launch.columns), depth = int(launch.depth);
  int row_tile = blockIdx.x;
  const int first_column = launch.column_tiles.take(row_tile) * Shape::COLUMNS;
  const int first_row = row_tile * Shape::ROWS, height = rows - first_row;
  const uint32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32 split = SPLITS == 1 ? 0 : warp / (Shape::DOWN * Shape::ACROSS);
  const uint32 top = warp % Shape::DOWN * Shape::WARP_ROWS;
  const uint32 left = warp / Shape::DOWN % Shape::ACROSS * Shape::WARP_COLUMNS;

  const auto gate_row_of = [&](int row) {
    return launch.repeats.divider.divide(min(row, rows - 1), 0);
  };
  const int first_gate_row = gate_row_of(first_row);
  const XPanel x(source_of_x, first_row);
  const WPanel w(launch.w, launch.w_pitch, first_column, columns);
  const GatePanel gate(launch.gate, launch.gate_pitch, first_gate_row, int(launch.gate_rows));
  const uint32 ring = uint32(__cvta_generic_to_shared(memory));
  const int steps = uint32(depth + Shape::DEPTH - 1) / Shape::DEPTH;
  const auto fetch = [&](int step, uint32 stage) {
    x.fetch(stage, step * Shape::DEPTH, depth);
    w.fetch(stage + W_START, step * Shape::DEPTH, depth);
    if constexpr (GATE_ROWS > 0) gate.fetch(stage + GATE_START, step * Shape::DEPTH, depth);
  };

  // The lane's first run. Its others are lines of 8 rows down, and groups across.
  const int row = top + lane / 4, column = first_column + left + lane % 4 * RUN;
  const auto count_of = [&](int line, int group) {
    return row + 8 * line < height ? columns - column - group * GROUP : 0;
  };
  const auto run_of = [&](const void* matrix, uint32 pitch, int line, int group) {
    T* corner = (T*)matrix + uint64(uint32(first_row)) * pitch;
    return corner + ((row + 8 * line) * pitch + column) + group * GROUP;
  };

  if (row_tile == 0) {
    constexpr int SHARERS = Shape::THREADS / Shape::COLUMNS;
    const int own = threadIdx.x / SHARERS;
    const int end = own < min(w.height, Shape::COLUMNS) ? min(depth, PREFETCHED) : 0;
#pragma unroll 1
    for (int i = threadIdx.x % SHARERS * CACHE_LINE; i < end; i += SHARERS * CACHE_LINE) {
      prefetch_to_l2(w.corner + (own * w.pitch + i));
    }
  }
  wait_for_prior_grid();

  Run<T, RUN, VECTORS> residuals[LINES][GROUPS];
  Run<Bias, RUN, VECTORS> biases[GROUPS];
  if (split == 0) UNROLL(group, GROUPS) {
    const int at = column + group * GROUP;
    if (BIAS) biases[group].read(static_cast<const Bias*>(launch.bias) + at, columns - at);
    if (RESIDUAL) UNROLL(line, LINES) {
      residuals[line][group].read(run_of(launch.residual, launch.residual_pitch, line, group),
                                  count_of(line, group));
    }
  }

#pragma unroll 1
  for (int step = 0; step < min(steps, STAGES - 1); ++step) {
    fetch(step, ring + step * STAGE_BYTES);
    commit_copies();
  }
  // Each step commits one group of copies, even an empty one, so that the waits can count them.
  UNROLL(step, STAGES - 1) if (step >= steps) commit_copies();

  // The rows that this lane addresses in ldmatrix. The p-th MMA of a group takes the p-th pair of
  // columns from each run, and one ldmatrix feeds two MMAs.
  const uint32 x_row = top + lane % 16, x_chunk = 2 * split + lane / 16;
  const uint32 w_row = left + lane % 8 / 2 * RUN + lane / 16 * 2 + lane % 2;
  const uint32 x_offset = XPanel::offset(x_row, x_chunk);
  const uint32 w_offset = WPanel::offset(w_row, 2 * split + lane / 8 % 2);
  uint32 gate_offsets[LINES / 2];
  UNROLL(m, LINES / 2) {
    const int gate_row = gate_row_of(first_row + x_row + 16 * m) - first_gate_row;
    gate_offsets[m] = GatePanel::offset(gate_row, x_chunk);
  }

  const auto wait_for_stage = [] {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // the stage is full, and the one before it has been read
  };
  wait_for_stage();
  float sums[LINES][GROUPS][RUN];
  UNROLL(line, LINES) UNROLL(group, GROUPS) UNROLL(j, RUN) {
    sums[line][group][j] = biases[group].at(j);
    if (RESIDUAL) sums[line][group][j] += residuals[line][group].at(j);
  }

  uint32 stage = ring, vacant = ring + (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (int step = 0;; ++step) {
    if (step + STAGES - 1 < steps) fetch(step + STAGES - 1, vacant);
    commit_copies();
    UNROLL(k, Shape::DEPTH / (16 * SPLITS)) {
      const uint32 deeper = 32 * SPLITS * k;  // bytes, which the swizzle makes an exclusive or
      uint32 a[LINES / 2][4];
      UNROLL(m, LINES / 2) {
        load_matrices(a[m], stage + (x_offset ^ deeper) + 16 * m * ROW_BYTES);
        if constexpr (GATE_ROWS > 0) {
          uint32 factors[4];
          load_matrices(factors, stage + (gate_offsets[m] ^ deeper) + GATE_START);
          UNROLL(i, 4) scale_pair<T>(a[m][i], factors[i]);
        }
      }
      UNROLL(group, GROUPS) UNROLL(quad, RUN / 4) {
        uint32 b[4];
        const int further = (group * GROUP + 4 * quad) * ROW_BYTES;
        load_matrices(b, stage + (w_offset ^ deeper) + W_START + further);
        UNROLL(m, LINES / 2) UNROLL(p, 2) {
          const int j = 4 * quad + 2 * p;
          multiply<T>(sums[2 * m][group] + j, sums[2 * m + 1][group] + j, a[m], b + 2 * p);
        }
      }
    }
    if (step + 1 == steps) break;
    wait_for_stage();
    vacant = stage;
    stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
  }

  const auto finish = [&](int line, int group, const float (&run)[RUN]) {
    T* first = run_of(launch.result, launch.result_pitch, line, group);
    write_run<VECTORS, Activation>(first, count_of(line, group), run);
  };
  if constexpr (SPLITS == 1) {
    UNROLL(group, GROUPS) {
      if (first_column + left + group * GROUP >= columns) break;
      UNROLL(line, LINES) finish(line, group, sums[line][group]);
    }
  } else {
    // The splits share out the runs, and each adds the parts of its own in a fixed order.
    constexpr int RUNS = LINES * GROUPS, PEERS = Shape::THREADS / SPLITS;
    const auto part = [&](int run, int quad, int owner) -> Chunk<float, 4>& {
      return memory[((run * RUN / 4 + quad) * SPLITS + owner) * PEERS + threadIdx.x % PEERS];
    };
    __syncthreads();
    UNROLL(run, RUNS) UNROLL(quad, RUN / 4) {
      const float* own = sums[run / GROUPS][run % GROUPS] + 4 * quad;
      part(run, quad, split) = {{own[0], own[1], own[2], own[3]}};
    }
    __syncthreads();
    UNROLL(turn, (RUNS + SPLITS - 1) / SPLITS) {
      const int run = turn * SPLITS + split;
      if (RUNS % SPLITS && run >= RUNS) break;
      float total[RUN];
      UNROLL(owner, SPLITS) UNROLL(quad, RUN / 4) {
        const Chunk<float, 4> values = part(run, quad, owner);
        UNROLL(j, 4) total[4 * quad + j] = values.at[j] + (owner ? total[4 * quad + j] : -0.0f);
      }
      finish(run / GROUPS, run % GROUPS, total);
    }
  }
}

template <class T, class Bias, bool BIAS, bool RESIDUAL, int GATE_ROWS, class Activation,
          class Shape, int LOAD_WIDTH, bool VECTORS>
__global__ void __launch_bounds__(Shape::THREADS, Shape::BLOCKS) linear_mma(const Launch launch) {
  compute_tile<T, Bias, BIAS, RESIDUAL, GATE_ROWS, Activation, Shape, LOAD_WIDTH, VECTORS,
               MatrixPanel<Shape, LOAD_WIDTH>>(launch, launch);
}

template <class T, class Bias, bool BIAS, bool RESIDUAL, class Activation, class Shape,
          bool VECTORS>
__global__ void __launch_bounds__(Shape::THREADS, Shape::BLOCKS) conv_mma(const ConvLaunch launch) {
  compute_tile<T, Bias, BIAS, RESIDUAL, 0, Activation, Shape, CHUNK, VECTORS, WindowPanel<Shape>>(
      launch.product, launch);
}
