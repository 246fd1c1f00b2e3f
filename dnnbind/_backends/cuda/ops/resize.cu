// Resizing and its gradient, for any strides. Weights are computed where they are used, from
// positions that are whole numbers. A gradient gathers, so it is deterministic.

enum Filter { NEAREST, LINEAR, CUBIC, ANTIALIASED_LINEAR, ANTIALIASED_CUBIC, AREA };

template <class Index> struct Range { Index first, end; };

// One axis: the fields of `Sampling` in _core/problems/resize.py, and the operands' strides.
template <Filter FILTER> struct Sampling {
  static constexpr bool IS_NORMALIZED = FILTER >= ANTIALIASED_LINEAR;
  static constexpr bool IS_CUBIC = FILTER == CUBIC || FILTER == ANTIALIASED_CUBIC;
  static constexpr int TAPS = FILTER == NEAREST ? 1 : FILTER == LINEAR ? 2 : 4;  // if not normalized

  int64 inputs, outputs, pitch, step, offset, before, after, unit;
  Divider by_pitch, by_step;
  float rounded_ratio, centre;
  float narrow_reciprocal, unused;
  double reciprocal;  // of `unit`
  int64 source_stride, result_stride;
  int64 totals;  // where the outputs' normalizers start, for an antialiased gradient

  template <class Index> __device__ Index position(Index output) const {
    const Index at = output * Index(step) + Index(offset);
    return FILTER == LINEAR ? max(at, Index(0)) : at;
  }
  template <class Index> __device__ Index clamp(Index input) const {
    return min(max(input, Index(0)), Index(inputs - 1));
  }
  // An output's first tap. Only with a filter that repeats the border may it lie beyond that.
  template <class Index> __device__ Index first_tap(Index output) const {
    if (FILTER == NEAREST && rounded_ratio) {
      return min(Index(__fmul_rn(float(output) + centre, rounded_ratio)), Index(inputs - 1));
    }
    constexpr int MARGIN = IS_NORMALIZED ? 0 : TAPS / 2;  // keeps the dividend from being negative
    const Index start = position(output) - Index(before) + (1 + MARGIN) * Index(pitch);
    return by_pitch.divide(IS_NORMALIZED ? max(start, Index(0)) : start, pitch) - MARGIN;
  }
  template <class Index> __device__ Range<Index> taps(Index output) const {
    const Index first = first_tap(output);
    if constexpr (!IS_NORMALIZED) return {first, first + TAPS};
    return {first, min(by_pitch.divide(position(output) + Index(after), pitch) + 1, Index(inputs))};
  }
  // The outputs that have an input as a tap.
  template <class Index> __device__ Range<Index> readers(Index input) const {
    const Index at = input * Index(pitch) - Index(offset);
    const auto first_from = [&](Index bound) {
      return min(by_step.divide(max(bound + Index(step - 1), Index(0)), step), Index(outputs));
    };
    Range<Index> range = {first_from(at - Index(after)), first_from(at + Index(before))};
    if (FILTER == LINEAR && input <= 1) range.first = 0;
    if (FILTER == NEAREST && rounded_ratio) {
      const auto correct = [&](Index& bound, Index wanted) {
        while (bound > 0 && first_tap(bound - 1) >= wanted) --bound;
        while (bound < outputs && first_tap(bound) < wanted) ++bound;
      };
      correct(range.first, input), correct(range.end, input + 1);
    }
    return range;
  }

  // A tap's weight, not yet normalized.
  template <class Real, class Index> __device__ Real weight(Index output, Index input) const {
    if constexpr (FILTER == NEAREST || FILTER == AREA) return 1;
    const Real scale = is_same<Real, float> ? Real(narrow_reciprocal) : Real(reciprocal);
    // From the filter's first zero, so that the weight there is exactly 0.
    const Index inside = Index(unit) - abs(input * Index(pitch) - position(output));
    if constexpr (!IS_CUBIC) return Real(max(inside, Index(0))) * scale;
    constexpr Real A = FILTER == CUBIC ? -0.75 : -0.5;
    const Real u = Real(inside) * scale, rest = Real(max(inside + Index(unit), Index(0))) * scale;
    return inside > 0 ? u * (-A + u * (2 * A + 3 - (A + 2) * u)) : -A * u * rest * rest;
  }
  // The weight in the transposed matrix, where the taps beyond the border belong to the border.
  template <class Real, class Index>
  __device__ Real share(Index output, Index input, const Real* normalizers) const {
    Real own = weight<Real>(output, input);
    if constexpr (FILTER == AREA) {
      const auto window = taps(output);
      return 1 / Real(window.end - window.first);
    } else if constexpr (IS_NORMALIZED) {
      return own * normalizers[totals + output];
    } else if constexpr (FILTER != NEAREST) {
      if (input == 0 || input == Index(inputs - 1)) UNROLL(k, TAPS / 2) {
        if (input == 0) own += weight<Real>(output, Index(-1 - k));
        if (input == Index(inputs - 1)) own += weight<Real>(output, input + 1 + k);
      }
    }
    return own;
  }
};

// ---- Interpolation: a few taps along each axis.

// `axes` gives the offsets in x and the result along images and channels, and then the output's
// plane, first row and first column.
template <Filter DEPTH, Filter HEIGHT, Filter BREADTH, int RANK> struct InterpolateLaunch {
  const void* x;
  void* result;
  int64 rows;  // that a thread walks
  Sampling<DEPTH> planes;
  Sampling<HEIGHT> lines;
  Sampling<BREADTH> columns;
  Axes<RANK, 5> axes;
};

template <class Real, class Index, Filter FILTER> struct Taps {
  static constexpr int COUNT = Sampling<FILTER>::TAPS;
  Index offsets[COUNT];
  Real weights[COUNT];

  Taps() = default;
  __device__ Taps(const Sampling<FILTER>& sampling, Index output) {
    const Index first = sampling.first_tap(output);
    UNROLL(k, COUNT) {
      offsets[k] = sampling.clamp(first + k) * Index(sampling.source_stride);
      weights[k] = sampling.template weight<Real>(output, first + k);
    }
  }
};

// A thread walks down a strip of outputs, a chunk wide: of columns with ALONG_ROWS, and else of
// channels. It keeps the input rows under it in registers, already interpolated along the other
// axes, so that enlarging reads each row once.
template <class T, class Out, class Real, class Index, Filter DEPTH, Filter HEIGHT, Filter BREADTH,
          int RANK, int WIDTH, bool ALONG_ROWS>
__global__ void __launch_bounds__(THREADS)
    interpolate(const InterpolateLaunch<DEPTH, HEIGHT, BREADTH, RANK> launch) {
  constexpr int LINES = Sampling<HEIGHT>::TAPS, COLUMNS = ALONG_ROWS ? WIDTH : 1;
  constexpr int CHANNELS = WIDTH / COLUMNS;
  if (global_thread() >= launch.axes.size) return;
  const auto at = launch.axes.locate(Index(global_thread()));
  const auto& lines = launch.lines;
  const Taps<Real, Index, DEPTH> planes(launch.planes, at.of[2]);
  Taps<Real, Index, BREADTH> columns[COLUMNS];
  UNROLL(c, COLUMNS) columns[c] = {launch.columns, at.of[4] + c};
  const T* x = static_cast<const T*>(launch.x) + at.of[0];
  Out* out = static_cast<Out*>(launch.result) + at.of[1] +
             at.of[2] * Index(launch.planes.result_stride) +
             at.of[4] * Index(launch.columns.result_stride);

  const auto read = [&](Index line, Real (&sums)[WIDTH]) {
    const Index start = lines.clamp(line) * Index(lines.source_stride);
    UNROLL(p, planes.COUNT) UNROLL(c, COLUMNS) UNROLL(k, columns[0].COUNT) {
      const auto values = read_chunk<CHANNELS>(x + (start + planes.offsets[p] + columns[c].offsets[k]));
      const Real weight = planes.weights[p] * columns[c].weights[k];
      UNROLL(j, CHANNELS) {
        const Real term = Real(widen(values.at[j])) * weight;
        sums[c + j] = p || k ? sums[c + j] + term : term;
      }
    }
  };

  Real held[LINES][WIDTH];
  Index top = -2 * LINES;  // the line in held[0]
  const Index end = min(at.of[3] + Index(launch.rows), Index(lines.outputs));
#pragma unroll 1
  for (Index row = at.of[3]; row < end; ++row) {
    const Index first = lines.first_tap(row);
    if (first - top == 1) {
      UNROLL(k, LINES - 1) UNROLL(j, WIDTH) held[k][j] = held[k + 1][j];
      read(first + LINES - 1, held[LINES - 1]);
    } else if (first != top) {
      UNROLL(k, LINES) read(first + k, held[k]);
    }
    top = first;
    Real sums[WIDTH];
    UNROLL(k, LINES) {
      const Real weight = lines.template weight<Real>(row, first + k);
      UNROLL(j, WIDTH) sums[j] = k ? sums[j] + held[k][j] * weight : held[k][j] * weight;
    }
    Chunk<Out, WIDTH> results;
    UNROLL(j, WIDTH) results.at[j] = convert<Out>(sums[j]);
    write_chunk(out + row * Index(lines.result_stride), results);
  }
}

// ---- Weighted sums: any number of taps, for the normalized filters and for all gradients.

// `axes` gives the offsets in the source and the result along all other axes, and then the position
// along each resized one.
template <Filter FILTER, int AXES, int RANK> struct SumsLaunch {
  const void* source;
  void* result;
  const void* normalizers;
  Sampling<FILTER> samplings[AXES];
  Axes<RANK, 2 + AXES> axes;
};

// Converting an integer is slow; in a float's low bits a byte needs only a subtraction.
template <class Real, class T, int WIDTH>
__device__ Real element(const Chunk<T, WIDTH>& chunk, int j) {
  if constexpr (is_same<T, uint8> && is_same<Real, float> && WIDTH >= 4) {
    const uint32 word = reinterpret_cast<const uint32*>(chunk.at)[j / 4];
    return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + j % 4)) - 0x1p23f;
  } else {
    return Real(widen(chunk.at[j]));
  }
}

// A group of SIZE threads sums one chunk of results, each member every SIZE-th tap of the last
// axis. It loads STEP of those taps together.
template <class T, class Out, class Real, class Index, Filter FILTER, bool GRADIENT, int AXES,
          int RANK, int WIDTH, int SIZE, int STEP>
__global__ void __launch_bounds__(THREADS) weighted_sums(const SumsLaunch<FILTER, AXES, RANK> launch) {
  using Group = ThreadGroups<ALONG, THREADS, SIZE, 1, 1>;
  constexpr int LAST = AXES - 1;
  constexpr bool DIVIDES = !GRADIENT && Sampling<FILTER>::IS_NORMALIZED;
  const int64 slot = global_thread() / SIZE;
  const bool active = slot < launch.axes.size;
  if (SIZE == 1 && !active) return;
  const auto at = launch.axes.locate(Index(active ? slot : 0));
  const T* source = static_cast<const T*>(launch.source) + at.of[0];
  Out* out = static_cast<Out*>(launch.result) + at.of[1];

  Range<Index> ranges[AXES];
  UNROLL(axis, AXES) {
    const auto& sampling = launch.samplings[axis];
    ranges[axis] = GRADIENT ? sampling.readers(at.of[2 + axis]) : sampling.taps(at.of[2 + axis]);
    out += at.of[2 + axis] * Index(sampling.result_stride);
  }
  const auto weight = [&](int axis, Index tap) {
    const auto& sampling = launch.samplings[axis];
    const auto* normalizers = static_cast<const Real*>(launch.normalizers);
    if constexpr (GRADIENT) return sampling.share(tap, at.of[2 + axis], normalizers);
    else return sampling.template weight<Real>(at.of[2 + axis], tap);
  };
  const auto offset = [&](int axis, Index tap) {
    return tap * Index(launch.samplings[axis].source_stride);
  };

  struct State { Real sums[WIDTH], total; } state = {};
  const Index end = ranges[LAST].end;
  for (Index start = ranges[LAST].first + Group::member(); start < end; start += STEP * SIZE) {
    // Past the end a thread loads its first tap again, so that no branch separates the loads.
    Index offsets[STEP];
    Real weights[STEP];
    UNROLL(k, STEP) {
      const Index tap = start + k * SIZE < end ? start + k * SIZE : start;
      offsets[k] = offset(LAST, tap), weights[k] = weight(LAST, tap);
    }
    const auto add_line = [&](Index line, Real factor) {
      Chunk<T, WIDTH> values[STEP];
      UNROLL(k, STEP) values[k] = read_chunk<WIDTH>(source + (line + offsets[k]));
      UNROLL(k, STEP) if (start + k * SIZE < end) {
        const Real both = factor * weights[k];
        UNROLL(j, WIDTH) state.sums[j] += element<Real>(values[k], j) * both;
        state.total += both;
      }
    };
    const auto add_plane = [&](Index plane, Real factor) {
      constexpr int AXIS = AXES > 1 ? LAST - 1 : 0;
#pragma unroll 2
      for (Index tap = ranges[AXIS].first; tap < ranges[AXIS].end; ++tap) {
        add_line(plane + offset(AXIS, tap), factor * weight(AXIS, tap));
      }
    };
    if constexpr (AXES == 1) add_line(0, 1);
    if constexpr (AXES == 2) add_plane(0, 1);
    if constexpr (AXES == 3) {
#pragma unroll 1
      for (Index tap = ranges[0].first; tap < ranges[0].end; ++tap) {
        add_plane(offset(0, tap), weight(0, tap));
      }
    }
  }

  state = Group::combine(state, [](State a, State b) {
    UNROLL(j, WIDTH) a.sums[j] += b.sums[j];
    a.total += b.total;
    return a;
  });
  if (!active || Group::member() != 0) return;
  const Real scale = DIVIDES ? 1 / state.total : 1;
  Chunk<Out, WIDTH> results;
  UNROLL(j, WIDTH) results.at[j] = convert<Out>(state.sums[j] * scale);
  write_chunk(out, results);
}

template <Filter FILTER, int AXES> struct NormalizersLaunch {
  void* normalizers;
  Sampling<FILTER> samplings[AXES];
};

// Writes the reciprocal of each output's sum of weights. A warp takes an output of each axis.
template <class Real, Filter FILTER, int AXES>
__global__ void normalizers(const NormalizersLaunch<FILTER, AXES> launch) {
  using Group = ThreadGroups<ALONG, THREADS, 32, 1, 1>;
  const int64 output = global_thread() / Group::SIZE;
  UNROLL(axis, AXES) {
    const auto& sampling = launch.samplings[axis];
    if (output >= sampling.outputs) continue;
    const auto taps = sampling.taps(output);
    Real total = 0;
    for (int64 tap = taps.first + Group::member(); tap < taps.end; tap += Group::SIZE) {
      total += sampling.template weight<Real>(output, tap);
    }
    total = Group::combine(total, [](Real a, Real b) { return a + b; });
    if (Group::member() == 0) static_cast<Real*>(launch.normalizers)[sampling.totals + output] = 1 / total;
  }
}
