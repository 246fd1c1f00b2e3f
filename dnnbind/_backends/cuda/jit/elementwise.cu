// One kernel for all elementwise work on strided operands: out = Op(inputs...). `Op` is a functor
// that codegen.py generates from an expression tree.

// `data` ends with the output. In `inner_strides` and `axes`, the output is operand 0. `axes`
// counts chunks.
template <int RANK, int OPERANDS, int SCALARS> struct Launch {
  void* data[OPERANDS];
  uint64 scalars[SCALARS ? SCALARS : 1];
  int64 length;  // of a row, in elements
  int64 inner_strides[OPERANDS];  // between a row's elements
  int64 rows;  // along axis 1, of which `axes` has only the first 1 / ITEMS if inputs are invariant
  Axes<RANK, OPERANDS> axes;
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
__device__ void process(const Launch<RANK, 1 + sizeof...(In), Op::SCALARS>& launch,
                        Inputs<POSITIONS...>) {
  const Index size = Index(launch.axes.size);
  constexpr bool IN_COLUMN = (In::is_invariant || ...);
  constexpr int PER_BLOCK = IN_COLUMN ? THREADS : THREADS * ITEMS;
  const Index first = Index(blockIdx.x) * PER_BLOCK + Index(threadIdx.x);
  if (first >= size) return;

  Chunk<T, WIDTH> results[ITEMS];
  Index targets[ITEMS], counts[ITEMS];
  bool exists[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    exists[i] = first + i * THREADS < size;
    auto offsets = launch.axes.locate(exists[i] && !IN_COLUMN ? first + i * THREADS : first);
    if constexpr (IN_COLUMN) {
      const Index down = i * Index(launch.axes.shape[1]);
      exists[i] = i == 0 || offsets.row + down < Index(launch.rows);
      const auto step = [&](int k) {
        return exists[i] ? down * Index(launch.axes.strides[k][1]) : 0;
      };
      offsets.of[0] += step(0);
      ((offsets.of[POSITIONS] += In::is_invariant ? 0 : step(POSITIONS)), ...);
    }
    targets[i] = offsets.of[0];
    counts[i] = IN_COLUMN ? WIDTH : Index(launch.length) - offsets.innermost * WIDTH;
    results[i] = compute<Op, T, WIDTH>(
        launch.scalars, load<In, WIDTH>(launch.data[POSITIONS - 1], offsets.of[POSITIONS],
                                        Index(launch.inner_strides[POSITIONS]), counts[i])...);
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (!exists[i]) break;
    store(static_cast<T*>(launch.data[sizeof...(In)]) + targets[i], results[i], counts[i]);
  }
}

// `Positions` is Inputs<1, ..., sizeof...(In)>.
template <class Op, class Index, int RANK, int WIDTH, int ITEMS, class Positions, class T,
          class... In>
__global__ void elementwise(const Launch<RANK, 1 + sizeof...(In), Op::SCALARS> launch) {
  wait_for_prior_grid();
  process<Op, Index, RANK, WIDTH, ITEMS, T, In...>(launch, Positions{});
}
