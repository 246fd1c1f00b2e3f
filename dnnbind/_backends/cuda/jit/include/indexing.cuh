// Indexing strided operands.

#define UNROLL(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// A *chunk* is a vector of contiguous elements: one load or store instruction per 16 bytes.
template <class T, int WIDTH>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Chunk { T at[WIDTH]; };

template <int WIDTH, class T> __device__ Chunk<T, WIDTH> read_chunk(const T* first) {
  return *reinterpret_cast<const Chunk<T, WIDTH>*>(first);
}

template <int WIDTH, class T> __device__ void write_chunk(T* first, Chunk<T, WIDTH> chunk) {
  *reinterpret_cast<Chunk<T, WIDTH>*>(first) = chunk;
}

// Returns a global address as one that the compiler cannot take apart. It would otherwise repeat
// the arithmetic behind it for each access.
template <class T> __device__ const T* settled(const T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// A predicated load: zeros unless `wanted`. The empty asm statement keeps the compiler from sinking
// the unpacking of narrow elements into the branch, which takes many more instructions.
template <int WIDTH, class T> __device__ Chunk<T, WIDTH> read_if(bool wanted, const T* first) {
  constexpr int BYTES = WIDTH * sizeof(T), WORDS = (BYTES + 3) / 4;
  Chunk<uint32, WORDS> words = {};
  first = settled(first);
  if (wanted) {
    if constexpr (BYTES == 1) words.at[0] = *reinterpret_cast<const uint8*>(first);
    if constexpr (BYTES == 2) words.at[0] = *reinterpret_cast<const uint16*>(first);
    if constexpr (BYTES >= 4) words = read_chunk<WORDS>(reinterpret_cast<const uint32*>(first));
  }
  UNROLL(i, WORDS) asm("" : "+r"(words.at[i]));
  Chunk<T, WIDTH> chunk;
  memcpy(&chunk, &words, BYTES);
  return chunk;
}

// How a thread's consecutive elements of an operand lie in memory.
enum Access { VECTOR, REPEATED, STRIDED };

// An input that is INVARIANT has the same values for all of a thread's chunks, and is loaded once.
template <class T, Access ACCESS, bool INVARIANT = false> struct Loaded {
  using Element = T;
  static constexpr Access access = ACCESS;
  static constexpr bool is_invariant = INVARIANT;
};

// Loads `count` elements, `stride` apart. Only the last chunk of a row has fewer than WIDTH.
template <class In, int WIDTH, class Index, class T = typename In::Element>
__device__ Chunk<T, WIDTH> load(const void* data, Index offset, Index stride, Index count) {
  const T* first = static_cast<const T*>(data) + offset;
  if (WIDTH == 1 || (In::access == VECTOR && count >= WIDTH)) return read_chunk<WIDTH>(first);
  Chunk<T, WIDTH> chunk;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    chunk.at[i] = first[In::access != REPEATED && i < count ? i * stride : 0];
  }
  return chunk;
}

// The positions of a kernel's inputs among its operands, to expand beside their types.
template <int... POSITIONS> struct Inputs {};

template <class Index, int OPERANDS> struct Offsets {
  Index of[OPERANDS];
  Index innermost, row;  // the positions along axes 0 and 1
};

// Fast division by a magic number, for 32-bit positions: a GPU has no integer divide instruction.
struct Divider {
  uint32 factor, shift;

  __device__ int64 divide(int64 position, int64 size) const { return position / size; }
  __device__ int32 divide(int32 position, int64) const {
    return (__umulhi(position, factor) + position) >> shift;
  }
};

// A size with its divider, for taking a linear index apart.
struct Count {
  int64 size;
  Divider divider;

  // Returns `position` modulo the size, and leaves the quotient in it.
  template <class Index> __device__ Index take(Index& position) const {
    const Index whole = position;
    position = divider.divide(whole, size);
    return whole - position * Index(size);
  }
};

// An index space that several operands share, as `Axes` in indexing.py packs it. Axis 0 is the
// innermost.
template <int RANK, int OPERANDS> struct Axes {
  int64 size;
  int64 shape[RANK];
  Divider dividers[RANK];
  int64 strides[OPERANDS][RANK];

  template <class Index> __device__ Offsets<Index, OPERANDS> locate(Index position) const {
    Offsets<Index, OPERANDS> offsets = {};
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const Index outer = axis == RANK - 1 ? 0 : dividers[axis].divide(position, shape[axis]);
      const Index at = position - outer * Index(shape[axis]);
      position = outer;
      if (axis == 0) offsets.innermost = at;
      if (axis == 1) offsets.row = at;
#pragma unroll
      for (int k = 0; k < OPERANDS; ++k) offsets.of[k] += at * Index(strides[k][axis]);
    }
    return offsets;
  }
};

constexpr int THREADS = 256;  // in a block, unless its kernel says otherwise
constexpr uint32 WHOLE_WARP = ~0u;

__device__ int64 global_thread() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Programmatic dependent launch: in a compiled function's graph, a kernel may start before the
// writes of the one before it are visible. So every kernel calls this before it touches global
// memory. In any other launch it returns at once.
//
// No kernel triggers its dependents early: their waiting blocks would crowd onto the few free SMs,
// which measured to cost as much as the overlap gains.
__device__ void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
