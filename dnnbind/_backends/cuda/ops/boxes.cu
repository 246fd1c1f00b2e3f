// Bounding boxes.

template <class Real> struct Box { Real low[2], high[2]; };

template <class T> __device__ Box<Wide<T>> read_box(const void* data, int64 offset, int64 stride) {
  const T* first = static_cast<const T*>(data) + offset;
  return {{widen(first[0]), widen(first[stride])},
          {widen(first[2 * stride]), widen(first[3 * stride])}};
}

// A multiply that is never contracted into an FMA, so that IoUs match the CPU's bit for bit.
__device__ float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class Real> __device__ Real area(Box<Real> box) {
  return rounded_product(box.high[0] - box.low[0], box.high[1] - box.low[1]);
}

template <class Real> __device__ Real overlap(Box<Real> a, Box<Real> b) {
  const Real width = fmin(a.high[0], b.high[0]) - fmax(a.low[0], b.low[0]);
  const Real height = fmin(a.high[1], b.high[1]) - fmax(a.low[1], b.low[1]);
  if (!(width > 0 && height > 0)) return 0;
  const Real shared = rounded_product(width, height), ratio = shared / (area(a) + area(b) - shared);
  return ratio > 0 ? ratio : 0;  // a NaN corner makes an area NaN
}

// The operands are the output and two arrays of boxes.
template <int RANK> struct Launch {
  void* data[3];
  double scalars[6];  // for decode: scale, shift and limit, each for x and y
  int64 inner_strides[3];  // between the four numbers of a box
  Axes<RANK, 3> axes;
};

template <class T, class Index, int RANK> __global__ void decode(const Launch<RANK> launch) {
  wait_for_prior_grid();
  using Real = Wide<T>;
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  // In a delta and an anchor, `low` holds the centre and `high` the size.
  const Box<Real> delta = read_box<T>(launch.data[1], offsets.of[1], launch.inner_strides[1]);
  const Box<Real> anchor = read_box<T>(launch.data[2], offsets.of[2], launch.inner_strides[2]);
  T* out = static_cast<T*>(launch.data[0]) + offsets.of[0];
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const Real scale = launch.scalars[k], shift = launch.scalars[2 + k];
    const Real limit = launch.scalars[4 + k];
    const Real growth =
        delta.high[k] < 1 ? exp(delta.high[k]) : Real(2.718281828459045) * delta.high[k];
    const Real centre = (anchor.low[k] + delta.low[k] * anchor.high[k]) * scale + shift;
    const Real half = anchor.high[k] * growth * scale / 2;
    const auto clipped = [limit](Real x) {
      return convert<T>(x < 0 ? Real(0) : x > limit ? limit : x);
    };
    out[k * launch.inner_strides[0]] = clipped(centre - half);
    out[(2 + k) * launch.inner_strides[0]] = clipped(centre + half);
  }
}

template <class T, class Index, int RANK> __global__ void iou(const Launch<RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  static_cast<T*>(launch.data[0])[offsets.of[0]] =
      convert<T>(overlap(read_box<T>(launch.data[1], offsets.of[1], launch.inner_strides[1]),
                         read_box<T>(launch.data[2], offsets.of[2], launch.inner_strides[2])));
}

// ---- NMS takes the boxes best first, a batch at a time, so its memory is not quadratic in their
// number.

constexpr int BATCH = 1024, WORDS = BATCH / 32;

struct Batch {
  const void* corners;
  const void* classes;
  const int64* order;
  int64* kept;
  int64* count;
  // A box *covers* another if their IoU is above the threshold, and their classes are equal.
  // Bit b of rivals[w][i]: box 32 w + b of the batch scores higher than box i, and covers it.
  // rivals[WORDS][i]: a box that an earlier batch kept covers box i.
  uint32 (*rivals)[BATCH];
  double threshold;
  int64 first, size;
  int64 box_stride, corner_stride, class_stride;
};

// One block per box of the batch. Class is void without classes.
template <class T, class Class> __global__ void find_rivals(const Batch batch) {
  wait_for_prior_grid();
  const int64* order = batch.order + batch.first;
  const int64 own = order[blockIdx.x];
  const auto box = read_box<T>(batch.corners, own * batch.box_stride, batch.corner_stride);
  const auto covers = [&](int64 other) {
    if constexpr (!is_same<Class, void>) {
      const Class* classes = static_cast<const Class*>(batch.classes);
      if (classes[other * batch.class_stride] != classes[own * batch.class_stride]) return false;
    }
    const auto rival = read_box<T>(batch.corners, other * batch.box_stride, batch.corner_stride);
    return overlap(rival, box) > Wide<T>(batch.threshold);
  };
  for (int other = threadIdx.x; other < BATCH; other += blockDim.x) {
    const uint32 word = __ballot_sync(WHOLE_WARP, other < blockIdx.x && covers(order[other]));
    if (other % 32 == 0) batch.rivals[other / 32][blockIdx.x] = word;
  }
  bool covered = false;
  for (int64 i = threadIdx.x, kept = *batch.count; i < kept && !covered; i += blockDim.x) {
    covered = covers(batch.kept[i]);
  }
  covered = __syncthreads_or(covered);
  if (threadIdx.x == 0) batch.rivals[WORDS][blockIdx.x] = covered;
}

// One block, with a thread per box. The warps decide in turn, and append their boxes to `kept`.
__global__ void __launch_bounds__(BATCH) keep_unrivalled(const Batch batch) {
  wait_for_prior_grid();
  __shared__ uint32 decided[WORDS];
  const bool real = threadIdx.x < batch.size;
  uint32 rivals[WORDS];
#pragma unroll
  for (int w = 0; w < WORDS; ++w) rivals[w] = real ? batch.rivals[w][threadIdx.x] : 0;
  bool alive = real && !batch.rivals[WORDS][threadIdx.x];
  int64 count = *batch.count;
#pragma unroll
  for (int w = 0; w < WORDS; ++w) {
    if (w == threadIdx.x / 32) {
      // Each iteration settles at least one more lane, as a lane's rivals all come before it.
      uint32 kept = __ballot_sync(WHOLE_WARP, alive), guess;
      do {
        guess = kept;
        kept = __ballot_sync(WHOLE_WARP, alive && !(rivals[w] & guess));
      } while (kept != guess);
      const int lane = threadIdx.x % 32;
      if (kept >> lane & 1) {
        batch.kept[count + __popc(kept & ((1u << lane) - 1))] =
            batch.order[batch.first + threadIdx.x];
      }
      if (lane == 0) decided[w] = kept;
    }
    __syncthreads();
    alive = alive && !(rivals[w] & decided[w]);
    count += __popc(decided[w]);
  }
  if (threadIdx.x == 0) *batch.count = count;
}
