// Walking strided operands.

// Neighbours in memory, read or written with one instruction.
template <class T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Chunk { T at[WIDTH]; };

template <int WIDTH, class T> __device__ Chunk<T, WIDTH> read_chunk(const T* first) {
  return *reinterpret_cast<const Chunk<T, WIDTH>*>(first);
}

template <int WIDTH, class T> __device__ void write_chunk(T* first, Chunk<T, WIDTH> chunk) {
  *reinterpret_cast<Chunk<T, WIDTH>*>(first) = chunk;
}

template <class Index, int OPERANDS> struct Offsets { Index of[OPERANDS]; };

// Positions that several operands share, as `Axes` in axes.py packs them. Axis 0 is the innermost.
template <int RANK, int OPERANDS> struct Axes {
  int64 size;
  int64 shape[RANK];
  int64 strides[OPERANDS][RANK];

  template <class Index> __device__ Offsets<Index, OPERANDS> locate(Index position) const {
    Offsets<Index, OPERANDS> offsets = {};
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const Index at = axis == RANK - 1 ? position : position % Index(shape[axis]);
      position /= Index(shape[axis]);
#pragma unroll
      for (int k = 0; k < OPERANDS; ++k) offsets.of[k] += at * Index(strides[k][axis]);
    }
    return offsets;
  }
};

constexpr uint32 WHOLE_WARP = ~0u;

__device__ int64 global_thread() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }
