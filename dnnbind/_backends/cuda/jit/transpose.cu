// A copy whose operands are contiguous along different axes. A tile passes through shared memory,
// so that both the loads and the stores are coalesced.

// Rows are contiguous in the input, and columns in the output.
template <int RANK> struct Launch {
  const void* in;
  void* out;
  int64 rows, columns;
  int64 out_strides[2], in_strides[2];  // between rows, and between columns
  Axes<RANK, 4> tiles;  // of the output, the input, the first row and the first column
};

// The longer side is innermost, and is padded to avoid bank conflicts along the shorter side.
template <class T, int ROWS, int COLUMNS> struct Tile {
  static constexpr bool WIDE = COLUMNS >= ROWS;
  T elements[WIDE ? ROWS : COLUMNS][(WIDE ? COLUMNS : ROWS) + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
  __device__ T& operator()(int row, int column) {
    return WIDE ? elements[row][column] : elements[column][row];
  }
};

// READ and WRITE are the widths of a chunk. A chunk may run on into the next row or column, if that
// follows in memory, and lies wholly inside the operand or wholly outside.
template <class To, class From, class Index, int RANK, int ROWS, int COLUMNS, int READ, int WRITE>
__global__ void __launch_bounds__(THREADS) transpose(const Launch<RANK> launch) {
  wait_for_prior_grid();
  constexpr uint32 ELEMENTS = ROWS * COLUMNS;
  constexpr int READS = (ELEMENTS / READ + THREADS - 1) / THREADS;
  constexpr int WRITES = (ELEMENTS / WRITE + THREADS - 1) / THREADS;
  __shared__ Tile<To, ROWS, COLUMNS> tile;
  const auto offsets = launch.tiles.locate(Index(blockIdx.x));
  To* out = static_cast<To*>(launch.out) + offsets.of[0];
  const From* in = static_cast<const From*>(launch.in) + offsets.of[1];
  const uint32 rows = min(Index(ROWS), Index(launch.rows) - offsets.of[2]);
  const uint32 columns = min(Index(COLUMNS), Index(launch.columns) - offsets.of[3]);
  const auto offset = [](const int64* strides, Index row, Index column) {
    return row * Index(strides[0]) + column * Index(strides[1]);
  };

  // Out of bounds a thread loads the tile's first chunk, so that no branch separates the loads.
  Chunk<From, READ> chunks[READS];
#pragma unroll
  for (int i = 0; i < READS; ++i) {
    const uint32 index = (threadIdx.x + i * THREADS) * READ;
    const uint32 row = index / COLUMNS, column = index % COLUMNS;
    const bool inside = row < rows && column < columns;
    chunks[i] = read_chunk<READ>(in + (inside ? offset(launch.in_strides, row, column) : 0));
  }
#pragma unroll
  for (int i = 0; i < READS; ++i) {
    const uint32 index = (threadIdx.x + i * THREADS) * READ;
    if (i == READS - 1 && index >= ELEMENTS) break;
#pragma unroll
    for (int j = 0; j < READ; ++j) {
      tile((index + j) / COLUMNS, (index + j) % COLUMNS) = convert<To>(widen(chunks[i].at[j]));
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < WRITES; ++i) {
    const uint32 index = (threadIdx.x + i * THREADS) * WRITE;
    if (i == WRITES - 1 && index >= ELEMENTS) break;
    Chunk<To, WRITE> chunk;
#pragma unroll
    for (int j = 0; j < WRITE; ++j) chunk.at[j] = tile((index + j) % ROWS, (index + j) / ROWS);
    const uint32 row = index % ROWS, column = index / ROWS;
    To* target = out + offset(launch.out_strides, row, column);
    if (row < rows && column < columns) write_chunk(target, chunk);
  }
}
