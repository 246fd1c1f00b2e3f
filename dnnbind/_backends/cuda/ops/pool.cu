// Pooling and its gradients, for any strides. A thread takes a vector of channels where those are
// contiguous. A gradient gathers from the windows over its elements, so it is deterministic.

// ---- Compile-time parameters.

// A size for each spatial axis. Zeros mean that the sizes are known only at launch.
template <int... SIZES> struct Sizes {
  static constexpr int AXES = sizeof...(SIZES), PRODUCT = (SIZES * ...);
  static constexpr bool FIXED = PRODUCT > 0;

  __device__ static constexpr int along(int axis) {
    constexpr int sizes[] = {SIZES...};
    return sizes[axis];
  }
  template <class Index> __device__ static Index along(int axis, Index otherwise) {
    return FIXED ? along(axis) : otherwise;
  }
};

// ---- Launch parameters. The operands have the shape of x, then that of the result.

template <int OPERANDS> struct Slide {
  int64 inputs, outputs, taps, stride, dilation;
  int64 padding;                    // before the input
  int64 counted_from, counted_end;  // the positions that a mean counts
  Divider by_stride, by_dilation;
  int64 mem_strides[OPERANDS];

  template <class Index> __device__ Index start(Index window) const {
    return window * Index(stride) - Index(padding);
  }
  template <class Index> __device__ Index counted(Index window) const {
    const Index first = start(window);
    return min(first + Index(taps), Index(counted_end)) - max(first, Index(counted_from));
  }
  // How many of a window's taps lie less than `distance` past its start.
  template <class Index> __device__ Index taps_within(Index distance) const {
    return distance > 0 ? min(by_dilation.divide(distance - 1, dilation) + 1, Index(taps)) : 0;
  }
};

// `axes` gives each operand's offset along the images and channels, then the spatial positions.
template <int AXES, int RANK, int OPERANDS> struct Launch {
  void* data[OPERANDS];
  Slide<OPERANDS> slides[AXES];
  Axes<RANK, OPERANDS + AXES> axes;
};

// Calls `visit` with each position of a box, row by row. A fixed `Box` is unrolled; otherwise
// `size` gives the box's size.
template <class Box, int AXIS = 0, class Index, class Visit>
__device__ __forceinline__ void each(Index* at, Visit visit, const Index* size = nullptr) {
  if constexpr (AXIS == Box::AXES) {
    visit();
  } else if constexpr (Box::FIXED) {
    constexpr int COUNT = Box::along(AXIS);
    UNROLL(i, COUNT) at[AXIS] = i, each<Box, AXIS + 1>(at, visit, size);
  } else {
#pragma unroll (AXIS == Box::AXES - 1 ? 4 : 1)
    for (Index i = 0; i < size[AXIS]; ++i) at[AXIS] = i, each<Box, AXIS + 1>(at, visit, size);
  }
}

// ---- The reducers. `take` gets an element and its tap. A tap in the padding gets the nearest
// element, which is in the window too, so that no branch separates the loads. That element may lie
// between a dilated window's taps, so there such a tap is not taken.

template <class T, class Index> struct Mean {
  using Out = T;
  Wide<T> total = 0;
  __device__ void take(Wide<T> x, Index, bool inside) { total += inside ? x : 0; }
  __device__ Out result(Index count) const { return convert<T>(total / Wide<T>(count)); }
};

template <class T, class Index> struct Max {
  using Out = T;
  Wide<T> best = lowest<Wide<T>>();
  __device__ void take(Wide<T> x, Index, bool) { best = x > best || x != x ? x : best; }
  __device__ Out result(Index) const { return convert<T>(best); }
};

// The tap of the last NaN, or else of the first maximum. If all taps miss the input, no element
// asks for the result.
template <class T, class Index, class Tap> struct Winner {
  using Out = Tap;
  Wide<T> best = lowest<Wide<T>>();
  Index winner = -1;
  __device__ void take(Wide<T> x, Index tap, bool) {
    if (x > best || x != x || winner < 0) best = x, winner = tap;
  }
  __device__ Out result(Index) const { return Tap(winner); }
};

// ---- The kernels.

// A thread takes one window.
template <class State, class T, class Index, class Taps, bool DILATED, int RANK, int WIDTH>
__global__ void pool(const Launch<Taps::AXES, RANK, 2> launch) {
  wait_for_prior_grid();
  constexpr int AXES = Taps::AXES;
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  const T* x = static_cast<const T*>(launch.data[0]) + offsets.of[0];
  auto* out = static_cast<typename State::Out*>(launch.data[1]) + offsets.of[1];

  // Along each axis, the walk has `size` taps, from the position `firsts` and the tap `skipped` on.
  Index starts[AXES], skipped[AXES], firsts[AXES], size[AXES], at[AXES], count = 1;
  UNROLL(axis, AXES) {
    const auto& slide = launch.slides[axis];
    const Index window = offsets.of[2 + axis], start = starts[axis] = slide.start(window);
    if constexpr (DILATED) {
      skipped[axis] = Taps::FIXED ? 0 : slide.taps_within(-start);
      firsts[axis] = start + skipped[axis] * Index(slide.dilation);
      size[axis] = slide.taps_within(Index(slide.inputs) - start) - skipped[axis];
    } else {
      firsts[axis] = Taps::FIXED ? start : max(start, Index(0));
      size[axis] = min(start + Index(slide.taps), Index(slide.inputs)) - firsts[axis];
    }
    count *= slide.counted(window);
    out += window * Index(slide.mem_strides[1]);
  }

  State states[WIDTH];
  const auto take = [&] {
    Index offset = 0, tap = 0;
    bool inside = true;
    UNROLL(axis, AXES) {
      const auto& slide = launch.slides[axis];
      const Index wanted = firsts[axis] + at[axis] * (DILATED ? Index(slide.dilation) : 1);
      const Index pos = Taps::FIXED ? min(max(wanted, Index(0)), Index(slide.inputs - 1)) : wanted;
      offset += pos * Index(slide.mem_strides[0]);
      const Index own = DILATED ? skipped[axis] + at[axis] : pos - starts[axis];
      tap = tap * Taps::along(axis, Index(slide.taps)) + own;
      inside &= pos == wanted;
    }
    const auto values = read_chunk<WIDTH>(x + offset);
    if (inside || !DILATED) UNROLL(i, WIDTH) states[i].take(widen(values.at[i]), tap, inside);
  };
  each<Taps>(at, take, size);

  Chunk<typename State::Out, WIDTH> results;
  UNROLL(i, WIDTH) results.at[i] = states[i].result(count);
  write_chunk(out, results);
}

// The operands are the result, dy, and the taps that won. For a mean `Tap` is void.
//
// With fixed taps, a thread takes a `Block` of stride-many elements along each axis, since the same
// `Windows` overlap all of them. Otherwise the block is one element.
template <class Tap, class T, class Index, class Taps, class Block, class Windows, int RANK,
          int WIDTH>
__global__ void pool_gradient(const Launch<Taps::AXES, RANK, 3> launch) {
  wait_for_prior_grid();
  using Real = Wide<T>;
  constexpr int AXES = Taps::AXES;
  constexpr bool FIXED = Taps::FIXED, IS_MEAN = is_same<Tap, void>;
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));

  // Along each axis: the block's first element, and the windows from the last one back.
  Index corner[AXES], windows[AXES], last[AXES], first_tap[AXES];
  UNROLL(axis, AXES) {
    const auto& slide = launch.slides[axis];
    const Index at = offsets.of[3 + axis];
    if constexpr (FIXED) {
      corner[axis] = slide.start(at), last[axis] = at, first_tap[axis] = 0;
    } else {
      const Index padded = at + Index(slide.padding), taps = Index(slide.taps);
      const auto window = [&](Index pos) { return slide.by_stride.divide(pos, slide.stride); };
      corner[axis] = at, last[axis] = min(window(padded), Index(slide.outputs - 1));
      first_tap[axis] = at - slide.start(last[axis]);
      windows[axis] = last[axis] - (padded < taps ? -1 : window(padded - taps));
    }
  }

  Real sums[Block::PRODUCT][WIDTH] = {};
  Index back[AXES], pos[AXES];
  const auto gather = [&] {
    Index from[] = {offsets.of[1], offsets.of[2]}, count = 1;
    bool exists = true;
    UNROLL(axis, AXES) {
      const auto& slide = launch.slides[axis];
      const Index wanted = last[axis] - back[axis];
      const Index window = FIXED ? min(max(wanted, Index(0)), Index(slide.outputs - 1)) : wanted;
      UNROLL(k, 2) from[k] += window * Index(slide.mem_strides[1 + k]);
      count *= slide.counted(window);
      exists &= window == wanted;
    }
    const auto dy = read_chunk<WIDTH>(static_cast<const T*>(launch.data[1]) + from[0]);
    const auto winners = [&] {
      if constexpr (IS_MEAN) return dy;
      else return read_chunk<WIDTH>(static_cast<const Tap*>(launch.data[2]) + from[1]);
    }();
    const Real share = IS_MEAN ? 1 / Real(count) : 1;

    each<Block>(pos, [&] {
      Index slot = 0, tap = 0;
      bool covered = exists;
      UNROLL(axis, AXES) {
        const auto& slide = launch.slides[axis];
        const Index taps = Taps::along(axis, Index(slide.taps));
        const Index step = FIXED ? Block::along(axis) : Index(slide.stride);
        const Index own = first_tap[axis] + back[axis] * step + pos[axis];
        slot = slot * Block::along(axis) + pos[axis];
        tap = tap * taps + own;
        covered &= !FIXED || own < taps;
      }
      UNROLL(i, WIDTH) {
        bool gets = covered;
        if constexpr (!IS_MEAN) gets &= winners.at[i] == tap;
        if (gets) sums[slot][i] += widen(dy.at[i]) * share;
      }
    });
  };
  each<Windows>(back, gather, windows);

  each<Block>(pos, [&] {
    Index slot = 0, offset = offsets.of[0];
    bool inside = true;
    UNROLL(axis, AXES) {
      const Index at = corner[axis] + pos[axis];
      slot = slot * Block::along(axis) + pos[axis];
      offset += at * Index(launch.slides[axis].mem_strides[0]);
      inside &= 0 <= at && at < Index(launch.slides[axis].inputs);
    }
    Chunk<T, WIDTH> results;
    UNROLL(i, WIDTH) results.at[i] = convert<T>(sums[slot][i]);
    if (inside) write_chunk(static_cast<T*>(launch.data[0]) + offset, results);
  });
}

// The gradient of a dilated maximum, with the operands of `pool_gradient`. A thread takes one
// element, and for each tap the window, if any, that has this tap there.
template <class Tap, class T, class Index, class Taps, int RANK, int WIDTH>
__global__ void dilated_gradient(const Launch<Taps::AXES, RANK, 3> launch) {
  wait_for_prior_grid();
  constexpr int AXES = Taps::AXES;
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  T* out = static_cast<T*>(launch.data[0]) + offsets.of[0];

  // Along each axis: the element's position in the padded input, and the taps that may reach it.
  Index padded[AXES], skipped[AXES], size[AXES], at[AXES];
  UNROLL(axis, AXES) {
    const auto& slide = launch.slides[axis];
    const Index pos = offsets.of[3 + axis];
    padded[axis] = pos + Index(slide.padding);
    const Index last_start = slide.start(Index(slide.outputs - 1));
    skipped[axis] = Taps::FIXED ? 0 : slide.taps_within(pos - last_start);
    size[axis] = slide.taps_within(padded[axis] + 1) - skipped[axis];
    out += pos * Index(slide.mem_strides[0]);
  }

  Wide<T> sums[WIDTH] = {};
  const auto gather = [&] {
    Index from[] = {offsets.of[1], offsets.of[2]}, tap = 0;
    bool exists = true;
    UNROLL(axis, AXES) {
      const auto& slide = launch.slides[axis];
      const Index own = skipped[axis] + at[axis];
      const Index start = padded[axis] - own * Index(slide.dilation);
      const Index nearest = slide.by_stride.divide(max(start, Index(0)), slide.stride);
      const Index window = min(nearest, Index(slide.outputs - 1));
      UNROLL(k, 2) from[k] += window * Index(slide.mem_strides[1 + k]);
      tap = tap * Taps::along(axis, Index(slide.taps)) + own;
      exists &= window * Index(slide.stride) == start;
    }
    const auto dy = read_chunk<WIDTH>(static_cast<const T*>(launch.data[1]) + from[0]);
    const auto winners = read_chunk<WIDTH>(static_cast<const Tap*>(launch.data[2]) + from[1]);
    UNROLL(i, WIDTH) sums[i] += exists && winners.at[i] == tap ? widen(dy.at[i]) : 0;
  };
  each<Taps>(at, gather, size);

  Chunk<T, WIDTH> results;
  UNROLL(i, WIDTH) results.at[i] = convert<T>(sums[i]);
  write_chunk(out, results);
}
