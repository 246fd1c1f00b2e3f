// One kernel for all elementwise work on strided operands: out = Op(inputs...). `Op` is a functor
// that codegen.py generates from an expression tree.

// The output is operand 0. `axes` counts chunks.
template <int RANK, int OPERANDS> struct Sizes {
  int64 length;  // of a row, in elements
  int64 inner_strides[OPERANDS];  // between a row's elements
  int64 rows;  // along axis 1, of which `axes` has only the first 1 / ITEMS if inputs are invariant
  Axes<RANK, OPERANDS> axes;
};

// Each row of `data` ends with the output.
template <int COUNT, int RANK, int OPERANDS, int SCALARS> struct Launch {
  void* data[COUNT][OPERANDS];
  uint64 scalars[COUNT][SCALARS ? SCALARS : 1];
  Sizes<RANK, OPERANDS> sizes[COUNT];
  int64 first_blocks[COUNT];
};

template <class Op, class T, int WIDTH, class... Chunks>
__device__ Chunk<T, WIDTH> compute(const uint64* scalars, Chunks... inputs) {
  Chunk<T, WIDTH> result;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    result.at[i] = convert<T>(Op::apply(scalars, widen(inputs.at[i])...));
  }
  return result;
}

// WIDTH is above 1 only for an output whose rows are contiguous and aligned.
template <class T, int WIDTH, class Index>
__device__ void store(T* first, Chunk<T, WIDTH> chunk, Index count) {
  if (WIDTH == 1 || count >= WIDTH) return write_chunk(first, chunk);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    if (i < count) first[i] = chunk.at[i];
  }
}

// A thread takes ITEMS chunks, and loads them all before it stores any. They are a block apart; or,
// if some inputs are the same in every row, in one column of whole chunks. Past the end a thread
// loads its first chunk again, so that no branch separates the loads.
template <class Op, class Index, int RANK, int WIDTH, int ITEMS, class T, class... In,
          int... POSITIONS>
__device__ void process(void* const* data, const uint64* scalars,
                        const Sizes<RANK, 1 + sizeof...(In)>& sizes, Index block,
                        Inputs<POSITIONS...>) {
  const Index size = Index(sizes.axes.size);
  constexpr bool IN_COLUMN = (In::is_invariant || ...);
  constexpr int PER_BLOCK = IN_COLUMN ? THREADS : THREADS * ITEMS;
  const Index first = block * PER_BLOCK + Index(threadIdx.x);
  if (first >= size) return;

  Chunk<T, WIDTH> results[ITEMS];
  Index targets[ITEMS], counts[ITEMS];
  bool exists[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    exists[i] = first + i * THREADS < size;
    auto offsets = sizes.axes.locate(exists[i] && !IN_COLUMN ? first + i * THREADS : first);
    if constexpr (IN_COLUMN) {
      const Index down = i * Index(sizes.axes.shape[1]);
      exists[i] = i == 0 || offsets.row + down < Index(sizes.rows);
      const auto step = [&](int k) {
        return exists[i] ? down * Index(sizes.axes.strides[k][1]) : 0;
      };
      offsets.of[0] += step(0);
      ((offsets.of[POSITIONS] += In::is_invariant ? 0 : step(POSITIONS)), ...);
    }
    targets[i] = offsets.of[0];
    counts[i] = IN_COLUMN ? WIDTH : Index(sizes.length) - offsets.innermost * WIDTH;
    results[i] = compute<Op, T, WIDTH>(
        scalars, load<In, WIDTH>(data[POSITIONS - 1], offsets.of[POSITIONS],
                                 Index(sizes.inner_strides[POSITIONS]), counts[i])...);
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (!exists[i]) break;
    store(static_cast<T*>(data[sizeof...(In)]) + targets[i], results[i], counts[i]);
  }
}

// `Positions` is Inputs<1, ..., sizeof...(In)>. A COUNT above 1 is a batch of so many problems, each
// with blocks of its own; an unused entry's first block is past the grid.
template <int COUNT, class Op, class Index, int RANK, int WIDTH, int ITEMS, class Positions,
          class T, class... In>
__global__ void elementwise(
    const __grid_constant__ Launch<COUNT, RANK, 1 + sizeof...(In), Op::SCALARS> launch) {
  int entry = 0;
#pragma unroll
  for (int i = 1; i < COUNT; ++i) entry += blockIdx.x >= uint32(launch.first_blocks[i]);
  const Index block = Index(blockIdx.x) - (COUNT > 1 ? Index(launch.first_blocks[entry]) : 0);
  wait_for_prior_grid();
  process<Op, Index, RANK, WIDTH, ITEMS, T, In...>(launch.data[entry], launch.scalars[entry],
                                                   launch.sizes[entry], block, Positions{});
}
