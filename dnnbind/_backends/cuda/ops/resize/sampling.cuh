// What the resizing kernels share. Weights are computed where they are used, from positions that
// are whole numbers.

enum Filter { NEAREST, LINEAR, CUBIC, ANTIALIASED_LINEAR, ANTIALIASED_CUBIC, AREA };

template <class Index> struct Range { Index first, end; };

// One axis: the fields of `Sampling` in _core/problems/resize.py, and the operands' strides.
template <Filter FILTER> struct Sampling {
  static constexpr bool IS_NORMALIZED = FILTER >= ANTIALIASED_LINEAR;
  static constexpr bool IS_CUBIC = FILTER == CUBIC || FILTER == ANTIALIASED_CUBIC;
  // The taps of a filter that is not normalized.
  static constexpr int TAPS = FILTER == NEAREST ? 1 : FILTER == LINEAR ? 2 : 4;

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
    // A linear tap before the input weighs 0. It reads what the tap after the first would.
    return min(FILTER == LINEAR ? abs(input) : max(input, Index(0)), Index(inputs - 1));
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

  template <class Index> __device__ Index distance(Index output, Index input) const {
    return input * Index(pitch) - position(output);
  }
  // A tap's weight, not yet normalized.
  template <class Real, class Index> __device__ Real weight(Index output, Index input) const {
    return profile(Real(Index(unit) - abs(distance(output, input))));
  }
  // The weight so far inside the filter's first zero, where it is thus exactly 0.
  template <class Real> __device__ Real profile(Real inside) const {
    if constexpr (FILTER == NEAREST || FILTER == AREA) return 1;
    const Real u = inside * (is_same<Real, float> ? Real(narrow_reciprocal) : Real(reciprocal));
    if constexpr (!IS_CUBIC) return IS_NORMALIZED ? u : fmax(u, Real(0));
    constexpr Real A = FILTER == CUBIC ? -0.75 : -0.5;
    const Real rest = fmax(u + 1, Real(0));
    return u > 0 ? u * (-A + u * (2 * A + 3 - (A + 2) * u)) : -A * u * rest * rest;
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

// The WIDTH elements that share a thread's weights: a VECTOR, or else so far apart.
template <int WIDTH_, bool VECTOR> struct Batch {
  static constexpr int WIDTH = WIDTH_;
  template <class T> using Values = Chunk<T, WIDTH == 3 ? 4 : WIDTH>;

  int64 source_stride, result_stride;

  template <class T, class Index> __device__ Values<T> read(const T* source, Index at) const {
    if constexpr (VECTOR) return read_chunk<WIDTH>(source + at);
    Values<T> values;
    UNROLL(j, WIDTH) values.at[j] = source[at + j * Index(source_stride)];
    return values;
  }
  template <class Out, class Index, class Real>
  __device__ void write(Out* result, Index at, const Real* sums) const {
    Values<Out> values;
    UNROLL(j, WIDTH) values.at[j] = convert<Out>(sums[j]);
    if constexpr (VECTOR) write_chunk(result + at, values);
    else UNROLL(j, WIDTH) result[at + j * Index(result_stride)] = values.at[j];
  }
};
