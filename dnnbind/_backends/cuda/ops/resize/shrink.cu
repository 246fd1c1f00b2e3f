// A normalized filter of many taps along both axes of an image, in one pass over memory. A block
// takes a strip of the output. It sums the input rows into shared memory, then the columns.

constexpr int MAX_ROW_TAPS = 512, MAX_ELEMENTS = 4096;
constexpr int ITEMS = 2;  // the input rows that a thread loads together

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
template <class T, class Real>
constexpr bool READS_SUBNORMALS = is_same<T, uint8> && sizeof(Real) == 4;

// WIDTH elements, kept as they lie in memory: as bytes they would take a register each.
template <class T, int WIDTH> struct Packed {
  static constexpr int BYTES = sizeof(T) * WIDTH;
  uint32 words[(BYTES + 3) / 4];

  Packed() = default;
  __device__ Packed(const T* first) {
    if constexpr (BYTES < 4) {
      const auto chunk = read_chunk<WIDTH>(first);
      words[0] = 0, memcpy(words, &chunk, BYTES);
    } else {
      const auto chunk = read_chunk<BYTES / 4>(reinterpret_cast<const uint32*>(first));
      UNROLL(i, BYTES / 4) words[i] = chunk.at[i];
    }
  }
  template <class Real> __device__ Real at(int j) const {
    if constexpr (READS_SUBNORMALS<T, Real>) {
      return __uint_as_float(__byte_perm(words[j / 4], 0, 0x4440 + j % 4));
    } else {
      T values[WIDTH];
      memcpy(values, words, BYTES);
      return widen(values[j]);
    }
  }
};

// Adjacent output rows share input rows, and the columns' weights, so a block takes ROWS of them.
// Each then weighs the others' taps by 0, which is harmless only for integers.
template <class T, class Out, class Real, class Index, Filter FILTER, int RANK, int WIDTH, int ROWS>
__global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 4 : 1)
shrink(const Launch<FILTER, RANK> launch) {
  wait_for_prior_grid();
  constexpr Real WEIGHT_SCALE = READS_SUBNORMALS<T, Real> ? 0x1p126 : 1;
  constexpr Real SUM_SCALE = READS_SUBNORMALS<T, Real> ? 0x1p23 : 1;
  static_assert(ROWS == 1 || !is_float<T>);
  __shared__ Chunk<Real, ROWS> weights[ROWS * MAX_ROW_TAPS + ITEMS];
  __shared__ alignas(16) Real lines[ROWS][MAX_ELEMENTS];
  const auto at = launch.axes.locate(Index(blockIdx.x));
  const auto &rows = launch.rows, &columns = launch.columns;
  const Index left = at.of[3], channels = Index(launch.channels.size);
  const Index right = min(left + Index(launch.strip), Index(columns.outputs));
  const Index start = columns.taps(left).first * channels / WIDTH * WIDTH;
  const int count = columns.taps(right - 1).end * channels - start;

  // Past the last row, a block computes that one again.
  const auto row = [&](int r) { return min(at.of[2] + r, Index(rows.outputs - 1)); };
  const Index top = rows.first_tap(row(0));
  const int depth = rows.taps(row(ROWS - 1)).end - top;
  for (int k = threadIdx.x; k < depth + ITEMS; k += blockDim.x) UNROLL(r, ROWS) {
    const auto taps = rows.taps(row(r));
    const bool is_tap = taps.first <= top + k && top + k < taps.end;
    weights[k].at[r] = is_tap ? rows.template weight<Real>(row(r), top + k) * WEIGHT_SCALE : 0;
  }
  __syncthreads();

  const Index pitch = Index(rows.source_stride), last = (depth - 1) * pitch;
  const T* x = static_cast<const T*>(launch.x) + at.of[0] + top * pitch + start;
  for (int own = threadIdx.x * WIDTH; own < count; own += blockDim.x * WIDTH) {
    Chunk<Real, WIDTH> sums[ROWS] = {};
    Real totals[ROWS] = {};
#pragma unroll 1
    for (int first = 0; first < depth; first += ITEMS) {
      Packed<T, WIDTH> items[ITEMS];
      UNROLL(i, ITEMS) items[i] = {x + own + (first + i < depth ? (first + i) * pitch : last)};
      UNROLL(i, ITEMS) if (!is_float<T> || first + i < depth) {
        const auto factors = weights[first + i];
        UNROLL(r, ROWS) {
          UNROLL(j, WIDTH) sums[r].at[j] += items[i].template at<Real>(j) * factors.at[r];
          totals[r] += factors.at[r] * (1 / WEIGHT_SCALE);
        }
      }
    }
    UNROLL(r, ROWS) {
      const Real scale = SUM_SCALE * quick_divide(Real(1), totals[r]);
      UNROLL(j, WIDTH) sums[r].at[j] *= scale;
      write_chunk(lines[r] + own, sums[r]);
    }
  }
  __syncthreads();

  const Real unit = Index(columns.unit), step = Index(columns.pitch);  // whole numbers, and exact
  Out* out = static_cast<Out*>(launch.result) + at.of[1];
  for (int own = threadIdx.x; own < (right - left) * channels; own += blockDim.x) {
    int within = own;
    const int channel = launch.channels.take(within);
    const Index column = left + within;
    const auto taps = columns.taps(column);
    int position = taps.first * channels - start + channel;
    Real sums[ROWS] = {}, total = 0, distance = columns.distance(column, taps.first);
#pragma unroll 4
    for (int n = taps.end - taps.first; n; --n, position += channels, distance += step) {
      const Real weight = columns.profile(unit - fabs(distance));
      UNROLL(r, ROWS) sums[r] += lines[r][position] * weight;
      total += weight;
    }
    Out* pixel =
        out + column * Index(columns.result_stride) + channel * Index(launch.channel_stride);
    UNROLL(r, ROWS)
      pixel[row(r) * Index(rows.result_stride)] = convert<Out>(quick_divide(sums[r], total));
  }
}
