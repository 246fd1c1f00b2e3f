// Sampling at the points of a grid. Positions are rounded as in cpu/grid_sample.py, step by step,
// so that both devices choose the same pixels.

enum Padding { ZEROS, BORDER, REFLECTION };
// What `axes` locates: a thread's image, its point, its result at channel 0, and its first chunk.
enum Located { IMAGE, POINT, RESULT, GROUP };

struct Method { int64 padding, align_corners, farthest; };
struct SampledAxis { int64 length, stride; };

template <int RANK> struct Launch {
  const void* x;
  const void* grid;
  void* result;
  Method method;
  int64 chunks, groups;         // of channels; a thread takes every `groups`th chunk
  int64 in_stride, out_stride;  // between chunks
  int64 coordinate_stride;
  SampledAxis sampled[RANK];  // the last axis first, as a point's coordinates are
  Axes<RANK + 2, 4> axes;
};

// Never fused with an addition.
__device__ float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class T> __device__ T clipped(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

// A coordinate's position in pixels, never far from the axis.
template <int TAPS, class Real, class Index>
__device__ Real position_of(Real coordinate, Index length, const Method& method) {
  const Real span = Real(length - Index(method.align_corners)), farthest = Real(method.farthest);
  const Real start = method.align_corners ? Real(0) : Real(-0.5);
  const Real bounded =
      coordinate != coordinate ? Real(-1) : clipped(coordinate, -farthest, farthest);
  Real position = rounded_product(bounded + 1, span / 2) + start;
  if (method.padding == REFLECTION && span > 0) {
    const Real period = 2 * span, phase = fmod(fabs(position - start), period);
    position = fmin(phase, period - phase) + start;
  }
  if (method.padding != ZEROS && TAPS < 4) return clipped(position, Real(0), Real(length - 1));
  // At either limit all taps are outside, even if the length is rounded.
  return clipped(position, Real(-3), Real(length + length / 1024 + 2));
}

// A point's pixels along one axis. An offset is valid even if its tap is outside.
template <class Real, class Index, int TAPS> struct Taps {
  Index offsets[TAPS];
  Real weights[TAPS];
  bool is_inside[TAPS];

  __device__ void place(Real coordinate, const SampledAxis& axis, const Method& method) {
    const Index length = axis.length, last = length - 1, edge = !method.align_corners;
    const Real position = position_of<TAPS>(coordinate, length, method);
    const Real below = TAPS == 1 ? rint(position) : floor(position);
    const bool is_cubic = TAPS == 4, is_padded = method.padding != ZEROS;
    Index first = Index(below) - is_cubic;
    // A long axis's last position may have been rounded up.
    if (!is_cubic && is_padded && first > last) first = last;
    UNROLL(i, TAPS) {
      Index at = first + i;
      if (is_cubic && method.padding == REFLECTION) {
        at = at < 0 ? -at - edge : at > last ? last + edge - (at - last) : at;
      }
      const Index pixel = clipped(at, Index(0), last);
      offsets[i] = pixel * Index(axis.stride);
      is_inside[i] = pixel == at || (is_cubic && is_padded);
    }
    const Real t = position - below, u = 1 - t;
    if constexpr (TAPS == 1) {
      weights[0] = 1;
    } else if constexpr (TAPS == 2) {
      weights[0] = u;
      weights[1] = t;
    } else {
      weights[0] = Real(-0.75) * t * u * u;
      weights[1] = (Real(1.25) * t - Real(2.25)) * t * t + 1;
      weights[2] = (Real(1.25) * u - Real(2.25)) * u * u + 1;
      weights[3] = Real(-0.75) * u * t * t;
    }
  }
};

// The sums over the first AXES of `taps`. Every tap is read, so that no load waits for a branch.
template <int AXES, int WIDTH, class T, class Index, int TAPS>
__device__ Chunk<Wide<T>, WIDTH> interpolated(const T* x, Index offset,
                                              const Taps<Wide<T>, Index, TAPS>* taps) {
  Chunk<Wide<T>, WIDTH> sums;
  if constexpr (AXES == 0) {
    const Chunk<T, WIDTH> pixel = read_chunk<WIDTH>(x + offset);
    UNROLL(j, WIDTH) sums.at[j] = widen(pixel.at[j]);
  } else {
    const Taps<Wide<T>, Index, TAPS>& own = taps[AXES - 1];
    UNROLL(i, TAPS) {
      const Chunk<Wide<T>, WIDTH> inner =
          interpolated<AXES - 1, WIDTH, T, Index, TAPS>(x, offset + own.offsets[i], taps);
      UNROLL(j, WIDTH) {
        const Wide<T> term = (own.is_inside[i] ? inner.at[j] : Wide<T>(0)) * own.weights[i];
        sums.at[j] = i == 0 ? term : sums.at[j] + term;
      }
    }
  }
  return sums;
}

// A thread finds the taps of one point, and applies them to a few chunks of channels.
template <class T, class Coordinate, class Index, int RANK, int TAPS, int WIDTH>
__global__ void grid_sample(const Launch<RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.axes.size) return;
  const Offsets<Index, 4> offsets = launch.axes.locate(Index(global_thread()));
  const Coordinate* point = static_cast<const Coordinate*>(launch.grid) + offsets.of[POINT];
  Taps<Wide<T>, Index, TAPS> taps[RANK];
  UNROLL(axis, RANK) {
    const Wide<T> coordinate = widen(point[axis * Index(launch.coordinate_stride)]);
    taps[axis].place(coordinate, launch.sampled[axis], launch.method);
  }

  const T* x = static_cast<const T*>(launch.x);
  T* result = static_cast<T*>(launch.result) + offsets.of[RESULT];
#pragma unroll 1
  for (int64 chunk = offsets.of[GROUP]; chunk < launch.chunks; chunk += launch.groups) {
    const Index offset = offsets.of[IMAGE] + Index(chunk) * Index(launch.in_stride);
    const Chunk<Wide<T>, WIDTH> sums = interpolated<RANK, WIDTH, T, Index, TAPS>(x, offset, taps);
    Chunk<T, WIDTH> values;
    UNROLL(j, WIDTH) values.at[j] = convert<T>(sums.at[j]);
    write_chunk(result + Index(chunk) * Index(launch.out_stride), values);
  }
}
