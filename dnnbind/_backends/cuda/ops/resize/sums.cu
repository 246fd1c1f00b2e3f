// Weighted sums of any number of taps, for the normalized filters and for all gradients. A gradient
// gathers, so it is deterministic.

// `axes` gives the offsets in the source and the result along all other axes, and then the position
// along each resized one.
template <Filter FILTER, int AXES, class Elements, int RANK> struct SumsLaunch {
  const void* source;
  void* result;
  const void* normalizers;
  Sampling<FILTER> samplings[AXES];
  Elements elements;
  Axes<RANK, 2 + AXES> axes;
};

// A group of SIZE threads sums one batch of results, each member every SIZE-th tap of the last
// axis. It loads STEP of those taps together.
template <class T, class Out, class Real, class Index, Filter FILTER, bool GRADIENT, int AXES,
          class Elements, int RANK, int SIZE, int STEP>
__global__ void __launch_bounds__(THREADS)
    weighted_sums(const SumsLaunch<FILTER, AXES, Elements, RANK> launch) {
  wait_for_prior_grid();
  using Group = ThreadGroups<ALONG, THREADS, SIZE, 1, 1>;
  constexpr int LAST = AXES - 1, WIDTH = Elements::WIDTH;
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
      typename Elements::template Values<T> values[STEP];
      UNROLL(k, STEP) values[k] = launch.elements.read(source, line + offsets[k]);
      UNROLL(k, STEP) if (start + k * SIZE < end) {
        const Real both = factor * weights[k];
        UNROLL(j, WIDTH) state.sums[j] += Real(widen(values[k].at[j])) * both;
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
  UNROLL(j, WIDTH) state.sums[j] *= scale;
  launch.elements.write(out, Index(0), state.sums);
}

template <Filter FILTER, int AXES> struct NormalizersLaunch {
  void* normalizers;
  Sampling<FILTER> samplings[AXES];
};

// Writes the reciprocal of each output's sum of weights. A warp takes an output of each axis.
template <class Real, Filter FILTER, int AXES>
__global__ void normalizers(const NormalizersLaunch<FILTER, AXES> launch) {
  wait_for_prior_grid();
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
    if (Group::member() == 0)
      static_cast<Real*>(launch.normalizers)[sampling.totals + output] = 1 / total;
  }
}
