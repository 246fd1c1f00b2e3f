// The elementwise table's functions that take integers, or floats too, with NumPy's results.

template <class T> __device__ T absolute_value(T x) {
  if constexpr (is_float<T>) {
    return fabs(x);
  } else {
    return x < 0 ? T(-wrapping(x)) : x;
  }
}

template <class T> struct FloorDivision { T quotient, remainder; };

// The quotient is rounded down, so the remainder has the divisor's sign.
template <class T> __device__ FloorDivision<T> floor_division(T a, T b) {
  if constexpr (is_float<T>) {
    const T rest = fmod(a, b);
    if (b == 0) return {a / b, rest};
    const bool is_over = rest != 0 && (rest < 0) != (b < 0);
    // `a - rest` is a multiple of b, so `estimate` is a whole number but for rounding errors.
    const T estimate = (a - rest) / b - T(is_over), below = floor(estimate);
    return {estimate == 0 ? copysign(T(0), a / b) : below + T(estimate - below > T(0.5)),
            rest == 0 ? copysign(T(0), b) : is_over ? rest + b : rest};
  } else {
    // C++ leaves both undefined: division by zero, and the lowest value divided by -1.
    if (b == 0) return {0, 0};
    if (b < 0 && b == T(-1)) return {T(-wrapping(a)), 0};
    const T quotient = a / b, rest = a - quotient * b;
    const bool is_over = rest != 0 && (rest < 0) != (b < 0);
    return {T(quotient - is_over), T(is_over ? rest + b : rest)};
  }
}

// The quotient is rounded towards zero, so the remainder has the dividend's sign.
template <class T> __device__ T truncated_remainder(T a, T b) {
  if constexpr (is_float<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || (b < 0 && b == T(-1)) ? T(0) : T(a % b);
  }
}

// Wraps round. A negative exponent gives the reciprocal, truncated; for the base 0, that is 0.
template <class T> __device__ T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
  auto result = wrapping(T(1)), square = wrapping(base);
  for (auto rest = wrapping(exponent); rest != 0; rest >>= 1) {
    if (rest & 1) result *= square;
    square *= square;
  }
  return T(result);
}

// A count that is negative, or at least the type's width, shifts all bits out.
template <class T> __device__ T left_shift(T x, T count) {
  return uint64(count) < 8 * sizeof(T) ? T(wrapping(x) << count) : T(0);
}

template <class T> __device__ T right_shift(T x, T count) {
  return uint64(count) < 8 * sizeof(T) ? T(x >> count) : x < 0 ? T(-1) : T(0);
}

// A value that overflows when it is scaled has no digits to lose.
template <class T> __device__ T round_to_fraction(T x, T denominator) {
  const T scaled = x * denominator;
  return isinf(scaled) ? x : rint(scaled) / denominator;
}

// Rounds half to even. `step` is positive and even.
template <class T> __device__ T round_to_multiple(T x, T step) {
  if constexpr (is_float<T>) {
    return rint(x / step) * step;
  } else {
    const FloorDivision<T> parts = floor_division(x, step);
    const bool goes_up = parts.remainder + (parts.quotient & 1) > step / 2;
    return T((wrapping(parts.quotient) + goes_up) * wrapping(step));
  }
}
