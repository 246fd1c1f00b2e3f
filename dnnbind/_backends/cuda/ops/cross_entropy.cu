// Cross-entropy and its gradient. A thread group takes a *slice*: the logits of one label.

// How a group learns its slice's maximum, and its sum of exp(x - maximum).
enum Method {
  HELD,      // the slice fits the group's registers, and is read once
  STREAMED,  // the group reads it in rounds, and for the gradient once more
  SPLIT,     // a reduction has found both, and a block takes one round of the gradient
};

// The operands. The loss has no DLOGITS, and only SPLIT has PEAKS and NORMS, which share offsets.
// PER_LABEL is the loss, or dy.
enum Role { LOGITS, DLOGITS, LABELS, PER_LABEL, PEAKS, NORMS };

template <int KEPT> struct Launch {
  void* data[NORMS + 1];
  int64 ignore_index;
  int64 classes;
  int64 parts;          // the blocks that share a slice
  int64 chunks;         // in a slice
  int64 along[2];       // the strides between a slice's chunks
  int64 across[NORMS];  // the strides between a chunk's slices
  Axes<KEPT, NORMS> kept;
};

constexpr int IGNORED = -1, OUT_OF_RANGE = -2;

// Returns a label's class, or why it has none.
template <class Label> __device__ int64 class_of(Label label, int64 classes, int64 ignore_index) {
  const int64 value = int64(label);
  if (value == ignore_index && !(is_same<Label, uint64> && value < 0)) return IGNORED;
  return 0 <= value && value < classes ? value : OUT_OF_RANGE;
}

// An exact exponential is compute-bound on half data, whose rounding hides the quick one's error.
template <class T> __device__ Wide<T> exponential(Wide<T> x) {
  if constexpr (sizeof(T) == 2) return __expf(x);
  else return exp(x);
}

// A maximum starts here and not at -inf, so that logits of -inf weigh 0 before a finite one is
// seen. With none at all the sum is 0, which makes the results NaN.
template <class Real>
constexpr Real LOWEST_FINITE = sizeof(Real) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023;

#define IN_SLICE(k) _Pragma("unroll") for (int k = slice; k < ITEMS * WIDTH; k += SLICES)

// Without the second bound, a large block would take so many registers that only one fitted an SM.
template <bool GRADIENT, Method METHOD, class T, class Label, class Index, class Group, int KEPT>
__global__ void __launch_bounds__(Group::THREADS, Group::THREADS > 256 ? 1024 / Group::THREADS : 0)
    cross_entropy(const Launch<KEPT> launch) {
  wait_for_prior_grid();
  using Real = Wide<T>;
  constexpr int ITEMS = Group::ITEMS, WIDTH = Group::WIDTH, SLICES = Group::SLICES;
  constexpr int ROUND = Group::SIZE * ITEMS, CLASSES_PER_CHUNK = WIDTH / SLICES;
  const Index parts = METHOD == SPLIT ? Index(launch.parts) : 1, part = Index(blockIdx.x) % parts;
  const Index first = Index(blockIdx.x) / parts * Group::PER_BLOCK, slot = first + Group::group();
  const bool active = slot < launch.kept.size;
  const auto offsets = launch.kept.locate(active ? slot : first);
  const auto offset = [&](Role k, int slice) {
    return offsets.of[k] + slice * Index(launch.across[k]);
  };
  const auto memory = [&](Role k) { return static_cast<T*>(launch.data[k]); };
  const Index chunks = active ? Index(launch.chunks) : 0;

  // These loads come first, to be in flight together with the logits'.
  Label labels[SLICES];
  T dy[SLICES];
  UNROLL(slice, SLICES) {
    labels[slice] = static_cast<const Label*>(launch.data[LABELS])[offset(LABELS, slice)];
    if constexpr (GRADIENT) dy[slice] = memory(PER_LABEL)[offset(PER_LABEL, slice)];
  }

  // A staged gradient takes the place of the logits.
  __shared__ alignas(16) T rows[Group::STAGE_ELEMENTS];
  const Index length = Index(launch.classes);
  const int staged = length * int(min(int64(Group::PER_BLOCK), launch.kept.size - first));
  const auto address = [&](Role k, Index at) {
    if (Group::IS_STAGED) return rows + Group::group() * length + at * WIDTH;
    return memory(k) + offsets.of[k] + at * Index(launch.along[k]);
  };
  if constexpr (Group::IS_STAGED) Group::stage(rows, memory(LOGITS) + first * length, staged);

  // A thread's values of one round, of which every SLICES-th is in the same slice.
  Real x[ITEMS * WIDTH];
  const auto load = [&](Index start) {
    Chunk<T, WIDTH> items[ITEMS];
    UNROLL(i, ITEMS) {
      UNROLL(j, WIDTH) items[i].at[j] = convert<T>(lowest<Real>());
      const Index at = start + i * Group::SIZE;
      if (at < chunks) items[i] = read_chunk<WIDTH>(address(LOGITS, at));
    }
    UNROLL(i, ITEMS) UNROLL(j, WIDTH) x[i * WIDTH + j] = widen(items[i].at[j]);
  };

  // A norm is the sum's reciprocal for the gradient, and its logarithm for the loss.
  Real peaks[SLICES], norms[SLICES];
  if constexpr (METHOD == SPLIT) {
    UNROLL(slice, SLICES) {
      peaks[slice] = static_cast<const Real*>(launch.data[PEAKS])[offset(PEAKS, slice)];
      norms[slice] = static_cast<const Real*>(launch.data[NORMS])[offset(PEAKS, slice)];
    }
  } else {
    const auto larger = [](Real a, Real b) { return fmax(a, b); };
    Real totals[SLICES] = {};
    UNROLL(slice, SLICES) peaks[slice] = LOWEST_FINITE<Real>;
    Index start = Group::member();
    do {
      load(start);
      UNROLL(slice, SLICES) {
        Real peak = peaks[slice];
        IN_SLICE(k) peak = fmax(peak, x[k]);
        if constexpr (METHOD == HELD) peak = Group::combine(peak, larger);
        else totals[slice] *= exponential<T>(peaks[slice] - peak);
        IN_SLICE(k) totals[slice] += x[k] = exponential<T>(x[k] - peak);
        peaks[slice] = peak;
      }
    } while (METHOD == STREAMED && (start += ROUND) < chunks);
    UNROLL(slice, SLICES) {
      if constexpr (METHOD == STREAMED) {
        const Real own = peaks[slice];
        peaks[slice] = Group::combine(own, larger);
        totals[slice] *= exponential<T>(own - peaks[slice]);
      }
      const Real total = Group::combine(totals[slice], [](Real a, Real b) { return a + b; });
      norms[slice] = GRADIENT ? 1 / total : log(total);
    }
  }

  Index picks[SLICES];
  UNROLL(slice, SLICES) {
    picks[slice] = Index(class_of(labels[slice], launch.classes, launch.ignore_index));
  }
  const Real nan = __uint_as_float(0x7fffffff);

  if constexpr (!GRADIENT) {
    if (!active || Group::member() != 0) return;
    UNROLL(slice, SLICES) {
      const Index pick = picks[slice];
      Real loss = pick == IGNORED ? 0 : nan;
      if (pick >= 0) {
        const T* chunk = address(LOGITS, pick / CLASSES_PER_CHUNK);
        loss = norms[slice] - (widen(chunk[pick % CLASSES_PER_CHUNK + slice]) - peaks[slice]);
      }
      memory(PER_LABEL)[offset(PER_LABEL, slice)] = convert<T>(loss);
    }
  } else {
    UNROLL(slice, SLICES) norms[slice] *= picks[slice] == OUT_OF_RANGE ? nan : widen(dy[slice]);
    Index start = part * ROUND + Group::member();
    do {
      if constexpr (METHOD != HELD) {
        load(start);
        UNROLL(slice, SLICES) IN_SLICE(k) x[k] = exponential<T>(x[k] - peaks[slice]);
      }
      UNROLL(i, ITEMS) {
        const Index at = start + i * Group::SIZE;
        Chunk<T, WIDTH> results;
        UNROLL(j, WIDTH) {
          const int slice = j % SLICES;
          Real gradient = x[i * WIDTH + j] * norms[slice];
          if (at * CLASSES_PER_CHUNK + j / SLICES == picks[slice]) gradient -= widen(dy[slice]);
          results.at[j] = convert<T>(picks[slice] == IGNORED ? Real(0) : gradient);
        }
        if (at < chunks) write_chunk(address(DLOGITS, at), results);
      }
    } while (METHOD == STREAMED && (start += ROUND) < chunks);
    if constexpr (Group::IS_STAGED) {
      Group::unstage(memory(DLOGITS) + first * length, rows, staged);
    }
  }
}
