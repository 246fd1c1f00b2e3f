// What the attention kernels share: their operands, and a block's matrix products on FMA units.
//
// A block owns ROWS rows of one head, which are queries or keys, and WIDTH columns of their
// results. It walks the other sequence in tiles of COLUMNS. Each product streams its factors
// through shared memory, so any head size fits. A result that is wider than WIDTH takes several
// blocks, each of which computes the scores again.

constexpr int BLOCK = 128;

// NORMS is scratch memory. It has a row for each query, with the columns of `Norm`.
enum Role { Q, K, V, MASK, Y, STATS, DY, DQ, DK, DV, NORMS, OPERANDS };

// An operand is a matrix for each batch item and head. One that is not to be written has no rows.
struct Layout {
  int64 rows, columns, batch_stride, head_stride, row_stride, column_stride;
  Count group;  // the heads of q that share one of its heads
};

struct Launch {
  void* data[OPERANDS];
  uint64 scale, saturated;  // the bits of doubles
  int64 causal;
  int64 group;                 // the heads of q that a block sums over
  Count slices, tiles, heads;  // the grid, fastest first; the batch is the slowest
  Layout layouts[OPERANDS];
};

// ALIGNED says that rows are contiguous, and made of whole, aligned chunks of 4.
template <class T, class Index, bool ALIGNED> struct Matrix {
  T* data;
  Index rows, columns, row_stride, column_stride;

  __device__ T& operator()(Index row, Index column) const {
    return data[row * row_stride + column * (ALIGNED ? 1 : column_stride)];
  }

  // The part from an element on. It may be empty.
  __device__ Matrix from(Index row, Index column) const {
    return {&(*this)(row, column), rows - row, columns - column, row_stride, column_stride};
  }

  // Outside the matrix, these read zeros and write nothing.
  __device__ Chunk<T, 4> read(Index row, Index column) const {
    Chunk<T, 4> chunk = {};
    if constexpr (ALIGNED) {
      if (row < rows && column < columns) chunk = read_chunk<4>(&(*this)(row, column));
    } else {
      UNROLL(i, 4) if (row < rows && column + i < columns) chunk.at[i] = (*this)(row, column + i);
    }
    return chunk;
  }

  __device__ void write(Index row, Index column, Chunk<T, 4> chunk) const {
    if constexpr (ALIGNED) {
      if (row < rows && column < columns) write_chunk(&(*this)(row, column), chunk);
    } else {
      UNROLL(i, 4) if (row < rows && column + i < columns) (*this)(row, column + i) = chunk.at[i];
    }
  }
};

// A factor in shared memory, with a line for each step of the sum. A transposing store has lanes
// that are 4 lines apart, so a swizzle moves every 4 lines by SKEW banks.
template <class Real, int LINES, int LENGTH, int SKEW> struct Panel {
  alignas(16) Real values[LINES * LENGTH];

  __device__ Real* at(uint32 line, uint32 position) {
    return values + line * LENGTH + (position ^ line / 4 * SKEW % 32);
  }
};

// Part of a matrix on its way to shared memory, spread over the block's registers.
template <class T, int ROWS, int COLUMNS> struct Patch {
  static constexpr int SPAN = COLUMNS < 32 ? COLUMNS : 32, SWEEP = BLOCK * 4 / SPAN;
  static constexpr int DOWN = ROWS / SWEEP, ACROSS = COLUMNS / SPAN;
  static_assert(DOWN * SWEEP == ROWS && ACROSS * SPAN == COLUMNS);
  Chunk<T, 4> chunks[DOWN][ACROSS];

  // Where a thread's first chunk is.
  __device__ static int row() { return threadIdx.x / (SPAN / 4); }
  __device__ static int column() { return threadIdx.x % (SPAN / 4) * 4; }

  template <class Source, class Index>
  __device__ __forceinline__ void load(const Source& source, Index top, Index left) {
    const Source part = source.from(top + row(), left + column());
    UNROLL(i, DOWN) UNROLL(j, ACROSS) chunks[i][j] = part.read(i * SWEEP, j * SPAN);
  }

  template <class Target> __device__ __forceinline__ void store(Target& panel) const {
    UNROLL(i, DOWN) UNROLL(j, ACROSS) {
      Chunk<Wide<T>, 4> wide;
      UNROLL(c, 4) wide.at[c] = widen(chunks[i][j].at[c]);
      write_chunk(panel.at(row() + i * SWEEP, column() + j * SPAN), wide);
    }
  }

  // A chunk's 4 lines have the same swizzle.
  template <class Target> __device__ __forceinline__ void store_transposed(Target& panel) const {
    UNROLL(i, DOWN) UNROLL(j, ACROSS) UNROLL(c, 4) {
      panel.at(column() + j * SPAN, row() + i * SWEEP)[c * ROWS] = widen(chunks[i][j].at[c]);
    }
  }
};

// A thread holds HEIGHT consecutive rows of a tile, and 4 consecutive columns of every 32. DEPTH
// steps of a sum are in shared memory at a time, while the next are loaded into registers. `Mask`
// is an element type, or void.
template <class T_, class Mask, class Index_, bool ALIGNED, int ROWS_, int COLUMNS_, int WIDTH,
          int DEPTH>
struct Tiles {
  using T = T_;
  using Index = Index_;
  using Real = Wide<T>;
  using Data = Matrix<T, Index, ALIGNED>;
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, HEIGHT = ROWS / (BLOCK / 8);
  static constexpr int SCORES = COLUMNS / 8, SUMS = WIDTH / 8;  // in each of a thread's rows
  static constexpr int RUN = HEIGHT < 4 ? HEIGHT : 4;           // the rows in one access
  static constexpr int VALUE_ROWS = WIDTH <= 64 && 2 * DEPTH <= COLUMNS ? 2 * DEPTH : DEPTH;
  using Scores = Real[HEIGHT][SCORES];
  using Sums = Real[HEIGHT][SUMS];

  struct Shared {
    Panel<Real, COLUMNS, ROWS, 8> weights;
    union {
      struct {
        Panel<Real, DEPTH, ROWS, 128 / DEPTH> own;
        Panel<Real, DEPTH, COLUMNS, 128 / DEPTH> other;
      } factors;
      Panel<Real, VALUE_ROWS, WIDTH, 0> values;
    };
  };

  const Launch& launch;
  Shared& shared;
  // The block's first head of q, its first row, and its first column of the results.
  Index batch, head, top, left;
  // Whether the warp has any row within the matrix.
  bool has_rows;

  // Under `causal` the last queries and the first keys have the most work, so they start first.
  __device__ Tiles(const Launch& launch, Shared& shared, Role own)
      : launch(launch), shared(shared) {
    Index position = blockIdx.x;
    left = launch.slices.take(position) * WIDTH;
    const Index tile = launch.tiles.take(position);
    top = (own == Q ? Index(launch.tiles.size) - 1 - tile : tile) * ROWS;
    head = launch.heads.take(position) * Index(launch.group);
    batch = position;
    has_rows = top + int(threadIdx.x / 32 * 4 * HEIGHT) < length(own);
  }

  // A warp is 4 rows of 8 threads. Bits 1 and 4 of the lane give the row: a 16-byte load from
  // shared memory takes half the cycles if lanes that differ in bit 0, or in bit 1, share it.
  __device__ static int row(int i = 0) {
    return (threadIdx.x >> 4 << 1 | threadIdx.x >> 1 & 1) * HEIGHT + i;
  }
  __device__ static int column(int j = 0) {
    return (threadIdx.x >> 1 & 6 | threadIdx.x & 1) * 4 + j / 4 * 32 + j % 4;
  }

  // All-reduces over the 8 threads of a row.
  template <class Merge> __device__ static Real combine(Real value, Merge merge) {
    value = merge(value, shuffled(value, 1));
    value = merge(value, shuffled(value, 4));
    return merge(value, shuffled(value, 8));
  }
  __device__ static Real row_sum(Real value) {
    return combine(value, [](Real a, Real b) { return a + b; });
  }

  __device__ Index length(Role operand) const { return Index(launch.layouts[operand].rows); }
  __device__ Real scale() const { return scalar<Real>(launch.scale); }

  // The keys that the block's queries may see.
  __device__ Index visible_keys() const {
    return launch.causal ? min(length(K), min(length(Q), top + ROWS)) : length(K);
  }

  // Whether this thread is the one that writes what a row has one of.
  __device__ bool writes_row(Role operand, int i) const {
    return left == 0 && column() == 0 && top + row(i) < length(operand);
  }

  // An operand's matrix for the block's head of q, or for a later `member` of its group.
  template <class Element, bool IS_ALIGNED = false>
  __device__ Matrix<Element, Index, IS_ALIGNED> matrix(Role operand, Index member = 0) const {
    const Layout& layout = launch.layouts[operand];
    const Index own_head = layout.group.divider.divide(head + member, layout.group.size);
    const Index offset = batch * Index(layout.batch_stride) + own_head * Index(layout.head_stride);
    return {static_cast<Element*>(launch.data[operand]) + offset, Index(layout.rows),
            Index(layout.columns), Index(layout.row_stride), Index(layout.column_stride)};
  }
  __device__ Data data(Role operand, Index member = 0) const {
    return matrix<T, ALIGNED>(operand, member);
  }

  // Adds `steps` outer products, from the line `first` of `a`. The panels have zeros up to a
  // multiple of 8 steps.
  template <int COUNT, class A, class B>
  __device__ __forceinline__ void multiply(Real (&sums)[HEIGHT][COUNT], A& a, int first, B& b,
                                           int steps) const {
    if (!has_rows) return;
#pragma unroll 1
    for (int step = 0; step < steps; step += 8) {
      UNROLL(quad, 2) UNROLL(line, 4) {
        constexpr int LENGTH = COUNT * 8;
        Chunk<Real, RUN> down[HEIGHT / RUN];
        Chunk<Real, 4> across[COUNT / 4];
        UNROLL(i, HEIGHT / RUN) {
          down[i] = read_chunk<RUN>(a.at(first + step + 4 * quad, row(i * RUN)) + line * ROWS);
        }
        UNROLL(j, COUNT / 4) {
          across[j] = read_chunk<4>(b.at(step + 4 * quad, column()) + line * LENGTH + j * 32);
        }
        UNROLL(i, HEIGHT) UNROLL(j, COUNT) {
          sums[i][j] = fma(down[i / RUN].at[i % RUN], across[j / 4].at[j % 4], sums[i][j]);
        }
      }
    }
  }

  // The dot products of the block's rows of `own` with a tile of rows of `other`.
  __device__ __forceinline__ void dots(Scores& result, const Data& own, const Data& other,
                                       Index first) const {
    UNROLL(i, HEIGHT) UNROLL(j, SCORES) result[i][j] = 0;
    Patch<T, ROWS, DEPTH> a;
    Patch<T, COLUMNS, DEPTH> b;
    a.load(own, top, Index(0)), b.load(other, first, Index(0));
#pragma unroll 1
    for (Index done = 0; done < own.columns; done += DEPTH) {
      __syncthreads();  // the panels' last readers are done
      a.store_transposed(shared.factors.own), b.store_transposed(shared.factors.other);
      __syncthreads();
      const Index next = done + DEPTH, steps = min(own.columns - done, Index(DEPTH));
      if (next < own.columns) a.load(own, top, next), b.load(other, first, next);
      multiply(result, shared.factors.own, 0, shared.factors.other, int(steps));
    }
  }

  // A tile of scores, scaled and masked. The block's rows are those of OWN, which is Q or K; either
  // way a score has the same bits.
  template <Role OWN>
  __device__ __forceinline__ void scores(Scores& result, Index first, Index member = 0) const {
    constexpr Role OTHER = OWN == Q ? K : Q;
    dots(result, data(OWN, member), data(OTHER, member), first);
    UNROLL(i, HEIGHT) UNROLL(j, SCORES) {
      Real added = 0;
      if constexpr (!is_same<Mask, void>) {
        const Index own = min(top + row(i), length(OWN) - 1);
        const Index other = min(first + column(j), length(OTHER) - 1);
        const auto mask = matrix<Mask>(MASK, member);
        added = widen(OWN == Q ? mask(own, other) : mask(other, own));
      }
      if constexpr (is_same<Mask, bool>) {
        result[i][j] = added ? fma(result[i][j], scale(), Real(0)) : lowest<Real>();
      } else {
        result[i][j] = fma(result[i][j], scale(), added);
      }
    }
    const bool meets_diagonal = launch.causal && first < top + ROWS && top < first + COLUMNS;
    if (!meets_diagonal && first + COLUMNS <= length(OTHER)) return;
    UNROLL(i, HEIGHT) UNROLL(j, SCORES) {
      const Index own = top + row(i), other = first + column(j);
      const bool is_later = launch.causal && (OWN == Q ? other > own : own > other);
      if (is_later || other >= length(OTHER)) result[i][j] = lowest<Real>();
    }
  }

  // Puts a tile in shared memory, for `accumulate`. Only this warp reads its rows.
  __device__ __forceinline__ void set_weights(const Scores& tile) const {
    __syncwarp();
    UNROLL(i, HEIGHT / RUN) UNROLL(j, SCORES) {
      Chunk<Real, RUN> chunk;
      UNROLL(r, RUN) chunk.at[r] = tile[i * RUN + r][j];
      write_chunk(shared.weights.at(column(j), row(i * RUN)), chunk);
    }
  }

  // Multiplies the weights by a tile, element for element. The tile is overwritten.
  __device__ __forceinline__ void scale_weights(Scores& tile) const {
    UNROLL(i, HEIGHT / RUN) UNROLL(j, SCORES) {
      const auto chunk = read_chunk<RUN>(shared.weights.at(column(j), row(i * RUN)));
      UNROLL(r, RUN) tile[i * RUN + r][j] *= chunk.at[r];
    }
    set_weights(tile);
  }

  // Adds the product of the weights with a tile of rows of `values`, in the block's columns.
  __device__ __forceinline__ void accumulate(Sums& sums, const Data& values, Index first) const {
    const int count = int(min(values.rows - first, Index(COLUMNS)));
    Patch<T, VALUE_ROWS, WIDTH> patch;
    patch.load(values, first, left);
#pragma unroll 1
    for (int done = 0; done < count; done += VALUE_ROWS) {
      __syncthreads();
      patch.store(shared.values);
      __syncthreads();
      if (done + VALUE_ROWS < count) patch.load(values, first + done + VALUE_ROWS, left);
      multiply(sums, shared.weights, done, shared.values, min(count - done, VALUE_ROWS));
    }
  }

  // Writes the thread's row `i` of a result. A factor of 0 gives zeros, whatever the sums are.
  __device__ void write(Role operand, int i, const Real (&sums)[SUMS], Real factor) const {
    UNROLL(j, SUMS / 4) {
      Chunk<T, 4> chunk;
      UNROLL(c, 4) chunk.at[c] = convert<T>(factor == 0 ? Real(0) : sums[4 * j + c] * factor);
      data(operand).write(top + row(i), left + column(4 * j), chunk);
    }
  }
};
