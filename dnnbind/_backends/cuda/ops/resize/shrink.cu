// A normalized filter of many taps along both axes of an image, in one pass over memory. A block
// takes a strip of one output row. It sums the input rows into shared memory, then the columns.

constexpr int MAX_ROW_TAPS = 512, MAX_ELEMENTS = 4096;

// An input row is contiguous, and has `channels` elements for each column. `axes` gives the offsets
// in x and the result along all other axes, and then the output's row and first column.
template <Filter FILTER, int RANK> struct Launch {
  const void* x;
  void* result;
  Sampling<FILTER> rows, columns;
  int64 strip;  // in output columns
  Count channels;
  int64 channel_stride;  // in the result
  Axes<RANK, 4> axes;
};

// Converting an integer takes a slow instruction. A byte's bits are a subnormal float already,
// 2^-149 times its value, which a multiplication takes at full speed.
template <class T, class Real> constexpr bool READS_SUBNORMALS = is_same<T, uint8> && sizeof(Real) == 4;

template <class Real, class T, int WIDTH> __device__ Real element(Chunk<T, WIDTH> chunk, int j) {
  if constexpr (READS_SUBNORMALS<T, Real>) {
    uint32 words[(WIDTH + 3) / 4] = {};
    memcpy(words, &chunk, WIDTH);
    return __uint_as_float(__byte_perm(words[j / 4], 0, 0x4440 + j % 4));
  } else {
    return widen(chunk.at[j]);
  }
}

template <class T, class Out, class Real, class Index, Filter FILTER, int RANK, int WIDTH>
__global__ void __launch_bounds__(THREADS) shrink(const Launch<FILTER, RANK> launch) {
  constexpr int ITEMS = 4;
  constexpr Real WEIGHT_SCALE = READS_SUBNORMALS<T, Real> ? 0x1p126 : 1;
  constexpr Real SUM_SCALE = READS_SUBNORMALS<T, Real> ? 0x1p23 : 1;
  __shared__ Real weights[MAX_ROW_TAPS];
  __shared__ alignas(16) Real line[MAX_ELEMENTS];
  const auto at = launch.axes.locate(Index(blockIdx.x));
  const auto &rows = launch.rows, &columns = launch.columns;
  const Index row = at.of[2], left = at.of[3], channels = Index(launch.channels.size);
  const Index right = min(left + Index(launch.strip), Index(columns.outputs));
  const Index start = columns.taps(left).first * channels / WIDTH * WIDTH;
  const int count = columns.taps(right - 1).end * channels - start;
  const auto window = rows.taps(row);
  const int taps = window.end - window.first;

  for (int k = threadIdx.x; k < taps; k += blockDim.x) {
    weights[k] = rows.template weight<Real>(row, window.first + k) * WEIGHT_SCALE;
  }
  __syncthreads();

  const Index pitch = Index(rows.source_stride);
  const T* x = static_cast<const T*>(launch.x) + at.of[0] + window.first * pitch + start;
  for (int own = threadIdx.x * WIDTH; own < count; own += blockDim.x * WIDTH) {
    Real sums[WIDTH] = {}, total = 0;
    for (int k = 0; k < taps; k += ITEMS) {
      Chunk<T, WIDTH> items[ITEMS];
      UNROLL(i, ITEMS) items[i] = read_chunk<WIDTH>(x + (own + min(k + i, taps - 1) * pitch));
      UNROLL(i, ITEMS) if (i == 0 || k + i < taps) {
        const Real weight = weights[k + i];
        UNROLL(j, WIDTH) sums[j] += element<Real>(items[i], j) * weight;
        total += weight * (1 / WEIGHT_SCALE);
      }
    }
    const Real scale = SUM_SCALE / total;
    Chunk<Real, WIDTH> means;
    UNROLL(j, WIDTH) means.at[j] = sums[j] * scale;
    write_chunk(line + own, means);
  }
  __syncthreads();

  Out* out = static_cast<Out*>(launch.result) + at.of[1] + row * Index(rows.result_stride);
  for (int own = threadIdx.x; own < (right - left) * channels; own += blockDim.x) {
    int step = own;
    const int channel = launch.channels.take(step);
    const Index column = left + step;
    const auto range = columns.taps(column);
    const Real* value = line + (range.first * channels - start + channel);
    Real sum = 0, total = 0;
#pragma unroll 4
    for (Index tap = range.first; tap < range.end; ++tap, value += channels) {
      const Real weight = columns.template weight<Real>(column, tap);
      sum += *value * weight, total += weight;
    }
    const Index offset = column * Index(columns.result_stride) + channel * Index(launch.channel_stride);
    out[offset] = convert<Out>(sum / total);
  }
}
