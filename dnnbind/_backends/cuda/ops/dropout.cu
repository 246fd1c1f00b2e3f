// Dropout, for any strides. `DropoutProblem` defines the mask.

// ---- The mask.

// A *run* is elements whose row-major positions are consecutive. One call serves this many.
constexpr int DRAWS_PER_CALL = 8;

// Returns a bit for each of a call's elements, set if it is kept, from all 32 bits of its number.
// One call in 8,192 needs this, so it stays out of line.
__device__ __noinline__ uint32 settle_ties(uint64 seed, uint64 counter, uint64 threshold) {
  const Draws high = philox(seed, counter, 0), low = philox(seed, counter, 1);
  uint32 kept = 0;
  UNROLL(i, DRAWS_PER_CALL) kept |= uint32((high[i] << 16 | low[i]) >= threshold) << i;
  return kept;
}

// The same bits, from the numbers' high halves if those decide.
__device__ uint32 kept_in_call(uint64 seed, uint64 counter, uint64 threshold) {
  const Draws high = philox(seed, counter, 0);
  const uint32 limit = threshold >> 16;
  uint32 kept = 0;
  bool tied = false;
  UNROLL(i, DRAWS_PER_CALL) kept |= uint32(high[i] > limit) << i, tied |= high[i] == limit;
  return tied ? settle_ties(seed, counter, threshold) : kept;
}

// The bits of a run of up to DRAWS_PER_CALL elements, which may straddle two calls.
template <class Index>
__device__ uint32 kept_in_run(uint64 seed, Index position, int length, uint64 threshold) {
  const uint64 counter = position >> 3;
  const int skipped = position & 7;
  uint32 kept = kept_in_call(seed, counter, threshold);
  if (skipped + length > DRAWS_PER_CALL) {
    kept |= kept_in_call(seed, counter + 1, threshold) << DRAWS_PER_CALL;
  }
  return kept >> skipped;
}

// ---- The kernels.

// `axes` counts the threads' tiles. It gives the offsets in the result and in x, the row-major
// position, and the index along the axis of the runs.
template <int RANK> struct Launch {
  void* out;
  const void* in;
  const uint64* seed_array;
  uint64 threshold;
  double scale;
  uint64 seed_value;
  int64 has_seed_array;
  int64 length, run_strides[2];  // of the axis of the runs
  int64 between_runs;            // the distance in positions between a chunk's elements
  Axes<RANK, 4> axes;

  __device__ uint64 seed() const { return has_seed_array ? *seed_array : seed_value; }

  template <class T> __device__ T apply(T x, uint32 kept) const {
    return convert<T>(kept & 1 ? widen(x) * Wide<T>(scale) : Wide<T>(0));
  }
};

// For runs that are contiguous, as in NCHW. A thread takes one chunk.
template <class T, class Index, int RANK, int WIDTH>
__global__ void dropout_along(const Launch<RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  T* out = static_cast<T*>(launch.out) + offsets.of[0];
  const T* in = static_cast<const T*>(launch.in) + offsets.of[1];
  const int count = min(Index(launch.length) - offsets.of[3], Index(WIDTH));

  Chunk<T, WIDTH> chunk;
  if (count == WIDTH) chunk = read_chunk<WIDTH>(in);
  const uint32 kept = kept_in_run(launch.seed(), offsets.of[2], count, launch.threshold);
  if (count == WIDTH) {
    UNROLL(j, WIDTH) chunk.at[j] = launch.apply(chunk.at[j], kept >> j);
    write_chunk(out, chunk);
  } else {
#pragma unroll 1
    for (int j = 0; j < count; ++j) out[j] = launch.apply(in[j], kept >> j);
  }
}

// For runs that are strided, as in NHWC. A thread takes WIDTH adjacent runs, a chunk at each step,
// so that it uses all the bits that it generates and its accesses still coalesce.
template <class T, class Index, int RANK, int WIDTH>
__global__ void dropout_across(const Launch<RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  T* out = static_cast<T*>(launch.out) + offsets.of[0];
  const T* in = static_cast<const T*>(launch.in) + offsets.of[1];
  const int count = min(Index(launch.length) - offsets.of[3], Index(DRAWS_PER_CALL));

  // Past the end a thread loads its last chunk again, so that no branch separates the loads.
  Chunk<T, WIDTH> chunks[DRAWS_PER_CALL];
  UNROLL(i, DRAWS_PER_CALL) {
    chunks[i] = read_chunk<WIDTH>(in + min(i, count - 1) * Index(launch.run_strides[1]));
  }

  const uint64 seed = launch.seed();
  uint64 kept = 0;  // a byte for each run
#pragma unroll 1
  for (int j = WIDTH - 1; j >= 0; --j) {
    const Index position = offsets.of[2] + j * Index(launch.between_runs);
    kept = kept << 8 | uint8(kept_in_run(seed, position, count, launch.threshold));
  }

  UNROLL(i, DRAWS_PER_CALL) {
    UNROLL(j, WIDTH) chunks[i].at[j] = launch.apply(chunks[i].at[j], uint32(kept >> (8 * j + i)));
    if (i < count) write_chunk(out + i * Index(launch.run_strides[0]), chunks[i]);
  }
}
