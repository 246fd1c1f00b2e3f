// How elements of type T add up to a result of type Out: in reductions and scans.

// Floats add up in the wider of the two types, and in float32 at least.
template <class T, class WideOut> struct SumAccumulator { using Type = WideOut; };
template <> struct SumAccumulator<float64, float32> { using Type = float64; };

template <class T, class Out> struct Summation {
  using Total = typename SumAccumulator<T, Wide<Out>>::Type;

  // As in NumPy, an integer wraps round where `convert` would saturate, and a float is truncated.
  __device__ static Total term(T x) {
    if constexpr (is_float<T> && !is_float<Out> && !is_same<Out, bool>) {
      return convert<Total>(trunc(widen(x)));
    } else {
      return Total(widen(x));
    }
  }

  __device__ static Total add(Total a, Total b) { return Total(wrapping(a) + wrapping(b)); }
};
