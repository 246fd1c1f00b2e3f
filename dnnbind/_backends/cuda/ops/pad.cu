// Padding: each element of the output finds its source in the input.

struct PaddedAxis {
  Count padded;
  int64 before, length;  // the padding before the input, and the input's length
  int64 in_stride, out_stride;

  // The input's position for one of the output's. A CONSTANT border has none, and gives -1.
  template <Border MODE, class Index> __device__ Index source(Index position) const {
    const Index at = position - Index(before), size = length;
    if (0 <= at && at < size) return at;
    if (MODE == CONSTANT) return -1;
    if (MODE == REPLICATE || size == 1) return at < 0 ? 0 : size - 1;
    if (MODE == WRAP) return at < 0 ? size - 1 - ~at % size : at % size;
    // A period may not fit the signed type.
    const auto period = 2 * wrapping(size - 1), phase = wrapping(abs(at)) % period;
    return min(phase, period - phase);
  }
};

// Axis 0 is the innermost, and counts chunks.
template <int RANK> struct Launch {
  const void* in;
  void* out;
  uint64 value;
  int64 threads;
  int64 spacing;  // between a thread's items, along the outermost axis
  PaddedAxis axes[RANK];
};

// A thread takes ITEMS chunks that differ along the outermost axis only, so that they share the
// divisions and the borders of all other axes.
template <class T, class Value, Border MODE, class Index, int RANK, int WIDTH, int ITEMS>
__global__ void pad(const Launch<RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.threads) return;
  Index position = global_thread(), from = 0, to = 0;
  bool inside = true;
  UNROLL(i, RANK - 1) {
    const PaddedAxis& axis = launch.axes[i];
    const Index at = axis.padded.take(position), source = axis.source<MODE>(at);
    inside &= source >= 0;
    from += max(source, Index(0)) * Index(axis.in_stride);
    to += at * Index(axis.out_stride);
  }

  const PaddedAxis& outer = launch.axes[RANK - 1];
  const Index spacing = launch.spacing, size = outer.padded.size;
  const T value = convert<T>(scalar<Value>(launch.value));
  Chunk<T, WIDTH> items[ITEMS];
  UNROLL(i, ITEMS) {
    UNROLL(j, WIDTH) items[i].at[j] = value;
    const Index at = position + i * spacing, source = outer.source<MODE>(min(at, size - 1));
    if (MODE == CONSTANT && !(inside && source >= 0)) continue;
    const T* in = static_cast<const T*>(launch.in) + (from + source * Index(outer.in_stride));
    items[i] = read_chunk<WIDTH>(in);
  }
  UNROLL(i, ITEMS) {
    const Index at = position + i * spacing;
    if (at >= size) break;
    write_chunk(static_cast<T*>(launch.out) + (to + at * Index(outer.out_stride)), items[i]);
  }
}
