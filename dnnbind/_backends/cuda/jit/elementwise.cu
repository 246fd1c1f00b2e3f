// One kernel for all elementwise work on strided operands: out = Op(inputs...). `Op` is a functor
// that codegen.py generates from an expression tree.

// `data` ends with the output. In `inner_strides` and `axes`, the output is operand 0. `axes`
// counts chunks.
template <int RANK, int OPERANDS, int SCALARS> struct Launch {
  void* data[OPERANDS];
  uint64 scalars[SCALARS ? SCALARS : 1];
  int64 length;  // of a row, in elements
  int64 inner_strides[OPERANDS];  // between a row's elements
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

// A thread takes ITEMS chunks, a block apart, and loads them all before it stores any. Past the end
// it loads its first chunk again, so that no branch separates the loads.
template <class Op, class Index, int RANK, int WIDTH, int ITEMS, class T, class... In,
          int... POSITIONS>
__device__ void process(const Launch<RANK, 1 + sizeof...(In), Op::SCALARS>& launch,
                        Inputs<POSITIONS...>) {
  const Index size = Index(launch.axes.size);
  const Index first = Index(blockIdx.x) * (THREADS * ITEMS) + Index(threadIdx.x);
  if (first >= size) return;

  Chunk<T, WIDTH> results[ITEMS];
  Index targets[ITEMS], counts[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const Index position = first + i * THREADS < size ? first + i * THREADS : first;
    const auto offsets = launch.axes.locate(position);
    targets[i] = offsets.of[0];
    counts[i] = Index(launch.length) - offsets.innermost * WIDTH;
    results[i] = compute<Op, T, WIDTH>(
        launch.scalars, load<In, WIDTH>(launch.data[POSITIONS - 1], offsets.of[POSITIONS],
                                        Index(launch.inner_strides[POSITIONS]), counts[i])...);
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (first + i * THREADS >= size) break;
    store(static_cast<T*>(launch.data[sizeof...(In)]) + targets[i], results[i], counts[i]);
  }
}

// `Positions` is Inputs<1, ..., sizeof...(In)>.
template <class Op, class Index, int RANK, int WIDTH, int ITEMS, class Positions, class T,
          class... In>
__global__ void elementwise(const Launch<RANK, 1 + sizeof...(In), Op::SCALARS> launch) {
  process<Op, Index, RANK, WIDTH, ITEMS, T, In...>(launch, Positions{});
}
