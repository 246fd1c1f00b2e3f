// Finds whether a kernel is the product of a column and a row, so that the host need not read it.
//
// The row is the one with the largest weight, over the greatest common divisor of its significands.
// So factors that are exact, as those of a binomial kernel, are found exactly, and ties round as
// they do without the factors.

struct Launch {
  const void* w;
  void* factors;  // 1 or 0; the fills of the two passes; the column; the row
  double fill;
  int64 rows, columns, row_stride, column_stride;
  int64 entry_roundings, mean_roundings;
};

using WholeBlock = ThreadGroups<ALONG, THREADS, THREADS, 1, 1>;

// Of two numbers that are odd or 0.
__device__ uint64 odd_gcd(uint64 a, uint64 b) {
  while (a && b && a != b && a != 1 && b != 1) {
    const uint64 difference = max(a, b) - min(a, b);
    a = min(a, b);
    b = difference >> (__ffsll(difference) - 1);
  }
  return a == 1 || b == 1 ? 1 : max(a, b);
}

#define FOR_EACH(i, count) for (int64 i = threadIdx.x; i < (count); i += THREADS)

template <class W, class Real> __global__ void factor(const __grid_constant__ Launch launch) {
  constexpr int BITS = is_same<Real, float> ? 24 : 53;
  constexpr double ROUNDING = 1.0 / (uint64(1) << BITS);
  constexpr double SMALLEST_NORMAL = is_same<Real, float> ? 0x1p-126 : 0x1p-1022;
  const int64 rows = launch.rows, columns = launch.columns;
  Real *factors = static_cast<Real*>(launch.factors), *column = factors + 3, *row = column + rows;
  const auto weight = [&](int64 r, int64 c) -> Real {
    return widen(static_cast<const W*>(launch.w)[r * launch.row_stride + c * launch.column_stride]);
  };
  const auto add = [](double a, double b) { return a + b; };
  wait_for_prior_grid();

  // Of equal weights the first is the pivot, so that all threads agree on it.
  struct Entry { Real size; int64 index; } pivot = {0, 0};
  const auto larger = [](Entry a, Entry b) {
    return b.size > a.size || (b.size == a.size && b.index < a.index) ? b : a;
  };
  FOR_EACH(i, rows * columns) pivot = larger(pivot, {fabs(weight(i / columns, i % columns)), i});
  pivot = WholeBlock::combine(pivot, larger);
  const int64 pivot_row = pivot.index / columns, pivot_column = pivot.index % columns;

  uint64 divisor = 0;
  int exponent;
  FOR_EACH(c, columns) {
    const uint64 bits = ldexp(frexp(fabs(weight(pivot_row, c)), &exponent), BITS);
    if (bits) divisor = odd_gcd(divisor, bits >> (__ffsll(bits) - 1));
  }
  divisor = WholeBlock::combine(divisor, odd_gcd);
  // A power of two brings the column's magnitudes to a sum below 1, so the first pass cannot
  // overflow.
  double magnitudes = 0;
  FOR_EACH(r, rows) magnitudes += fabs(weight(r, pivot_column) / pivot.size);
  frexp(WholeBlock::combine(magnitudes, add) * divisor, &exponent);
  const auto row_factor = [&](int64 c) {
    return Real(ldexp(double(weight(pivot_row, c)) / divisor, exponent));
  };
  double column_sum = 0;
  FOR_EACH(c, columns) row[c] = row_factor(c);
  FOR_EACH(r, rows) column_sum += column[r] = weight(r, pivot_column) / row_factor(pivot_column);
  column_sum = WholeBlock::combine(column_sum, add);
  __syncthreads();  // the factors are written

  // An entry that is too far off, or that is not finite, makes the excess NaN.
  double excess = 0;
  FOR_EACH(i, rows * columns) {
    const int64 r = i / columns, c = i % columns;
    const double error = fabs(fma(column[r], row[c], -weight(r, c)));
    const double rounding = fabs(weight(r, c)) * ROUNDING;
    const bool is_close = error <= launch.entry_roundings * rounding + SMALLEST_NORMAL;
    excess += is_close ? error - launch.mean_roundings * rounding : __uint_as_float(0x7fffffff);
  }
  excess = WholeBlock::combine(excess, add);
  if (threadIdx.x > 0) return;
  factors[0] = excess <= 0;
  factors[1] = launch.fill;
  factors[2] = launch.fill * column_sum;
}
