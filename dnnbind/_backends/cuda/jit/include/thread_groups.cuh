// How a block's thread groups divide the slices of a reduction or a softmax. A *slice* is the
// elements that are reduced together. thread_groups.py chooses the parameters.

enum Reading {
  ALONG,   // loads coalesce within a slice
  ACROSS,  // loads coalesce across adjacent slices, and a chunk spans slices too
  STAGED,  // short, contiguous rows: the block copies them to shared memory first
};

template <class State> __device__ State shuffled(State state, int lanes) {
  uint32 words[(sizeof(State) + 3) / 4] = {};
  memcpy(words, &state, sizeof(State));
#pragma unroll
  for (uint32& word : words) word = __shfl_xor_sync(WHOLE_WARP, word, lanes);
  memcpy(&state, words, sizeof(State));
  return state;
}

// A group of SIZE threads works on one slice, or with ACROSS on WIDTH slices. Each member has ITEMS
// chunks of WIDTH elements in flight.
template <Reading READING, int THREADS_, int SIZE_, int ITEMS_, int WIDTH_> struct ThreadGroups {
  static constexpr int THREADS = THREADS_, SIZE = SIZE_, ITEMS = ITEMS_, WIDTH = WIDTH_;
  static constexpr bool IS_STAGED = READING == STAGED;
  static constexpr int PER_BLOCK = THREADS / SIZE;
  static constexpr int SLICES = READING == ACROSS ? WIDTH : 1;
  // The distance between the threads of one group.
  static constexpr int SPACING = READING == ACROSS ? PER_BLOCK : 1;
  static constexpr int STAGE_ELEMENTS = IS_STAGED ? THREADS * ITEMS * WIDTH : 1;

  __device__ static int member() { return threadIdx.x / SPACING % SIZE; }
  __device__ static int group() {
    return threadIdx.x / (SPACING * SIZE) * SPACING + threadIdx.x % SPACING;
  }

  // All-reduces the members' states: by warp shuffles, then through shared memory. The whole block
  // must call it.
  template <class State, class Merge> __device__ static State combine(State state, Merge merge) {
    constexpr int SPAN = SIZE * SPACING, STEP = SPACING > 32 ? SPACING : 32;
#pragma unroll
    for (int lanes = SPACING; lanes < SPAN && lanes < 32; lanes *= 2) {
      state = merge(state, shuffled(state, lanes));
    }
    if constexpr (SPAN > STEP) {
      // A slice has COUNT partial states. SHARERS lanes of each warp merge some, and shuffle again.
      constexpr int COUNT = SPAN / STEP, SHARERS = STEP / SPACING < COUNT ? STEP / SPACING : COUNT;
      __shared__ State partials[THREADS / STEP][SPACING];
      __syncthreads();  // the last call's readers are done
      if (threadIdx.x % STEP < SPACING) partials[threadIdx.x / STEP][threadIdx.x % SPACING] = state;
      __syncthreads();
      const int first = threadIdx.x / SPAN * COUNT + member() % SHARERS;
      state = partials[first][threadIdx.x % SPACING];
#pragma unroll
      for (int other = SHARERS; other < COUNT; other += SHARERS) {
        state = merge(state, partials[first + other][threadIdx.x % SPACING]);
      }
#pragma unroll
      for (int lanes = SPACING; lanes < SPACING * SHARERS; lanes *= 2) {
        state = merge(state, shuffled(state, lanes));
      }
    }
    return state;
  }

  // Copies elements between aligned global and shared memory. The whole block must call these.
  template <class T> __device__ static void stage(T* shared, const T* global, int count) {
    copy(shared, global, count, [](T* to, const T* from) {
#if __CUDA_ARCH__ >= 800
      const uint32 address = uint32(__cvta_generic_to_shared(to));
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from)
                   : "memory");
#else
      write_chunk(to, read_chunk<16 / sizeof(T)>(from));
#endif
    });
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
  }

  template <class T> __device__ static void unstage(T* global, const T* shared, int count) {
    __syncthreads();
    copy(global, shared, count,
         [](T* to, const T* from) { write_chunk(to, read_chunk<16 / sizeof(T)>(from)); });
  }

 private:
  template <class T, class Move>
  __device__ static void copy(T* to, const T* from, int count, Move move) {
    constexpr int FULL = 16 / sizeof(T);
    const int whole = count / FULL * FULL, rest = whole + threadIdx.x;
#pragma unroll 1
    for (int i = threadIdx.x * FULL; i < whole; i += THREADS * FULL) move(to + i, from + i);
    if (rest < count) to[rest] = from[rest];
  }
};
