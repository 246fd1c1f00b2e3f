// The statistics of slices that do not fit a thread group's registers. `moments` sums parts of
// cells, and `coefficients` merges those into what an elementwise kernel then applies.
//
// A *cell* is the part of a slice that has one scale and bias: a channel of a group. In a layer
// norm it is the whole slice, and the parameters are left to the other kernels.

// Sums over `count` values x, and with GRADIENT over as many values g.
template <class Real, bool GRADIENT> struct Moments;

template <class Real> struct alignas(16) Moments<Real, false> {
  Real count = 0, center = 0, deviations = 0, squares = 0;

  __device__ void take(Real x, Real) {
    const Real deviation = x - center;
    deviations += deviation, squares += deviation * deviation;
  }
  __device__ void move_center(Real to) {
    const Real step = to - center, moved = deviations - count * step;
    squares -= step * (deviations + moved), deviations = moved, center = to;
  }
  __device__ void add(const Moments& other) {
    count += other.count, deviations += other.deviations, squares += other.squares;
  }
};

template <class Real> struct Moments<Real, true> : Moments<Real, false> {
  using Base = Moments<Real, false>;
  Real gradients = 0, products = 0;  // the sums of g, and of g * deviation
  Real unused[2] = {};

  __device__ void take(Real x, Real g) {
    Base::take(x, g);
    gradients += g, products += g * (x - this->center);
  }
  __device__ void move_center(Real to) {
    products -= (to - this->center) * gradients;
    Base::move_center(to);
  }
  __device__ void add(const Moments& other) {
    Base::add(other);
    gradients += other.gradients, products += other.products;
  }
};

template <bool CENTERED, class State> __device__ State merged(State a, State b) {
  if (b.count == 0) return a;
  if constexpr (CENTERED) {
    const auto center = a.center + (b.center - a.center) * quick_divide(b.count, a.count + b.count);
    a.move_center(center), b.move_center(center);
  }
  a.add(b);
  return a;
}

// ---- The first pass.

// The operands are the inputs, then the states, in which a cell's parts are adjacent.
template <bool ACROSS, int CELLS, int INNER, int INPUTS> struct MomentsLaunch {
  void* data[INPUTS + 1];
  Tile<ACROSS> tile;
  Count tiles;  // across the cells
  int64 span;  // the chunks of a cell in one part
  int64 chunk_strides[INPUTS + 1];
  Axes<CELLS, INPUTS + 1> cells;
  Axes<INNER, INPUTS + 1> inner;
};

template <class Real, int WIDTH> struct Values { Real x[WIDTH], g[WIDTH]; };

template <class X, class G, class Real, int WIDTH, class... Chunks>
__device__ Values<Real, WIDTH> evaluate(Chunks... inputs) {
  Values<Real, WIDTH> values = {};
  UNROLL(j, WIDTH) {
    values.x[j] = X::apply(nullptr, widen(inputs.at[j])...);
    if constexpr (!is_same<G, void>) values.g[j] = G::apply(nullptr, widen(inputs.at[j])...);
  }
  return values;
}

// The functors `X` and `G` compute x and g from the inputs; without a gradient `G` is void. With
// ACROSS a chunk spans WIDTH cells. A thread's center is the mean of its first values.
template <class X, class G, bool CENTERED, class Real, class Index, bool ACROSS, int WIDTH,
          int ITEMS, int CELLS, int INNER, class... In, int... K>
__device__ void sum_part(const MomentsLaunch<ACROSS, CELLS, INNER, sizeof...(In)>& launch,
                         Inputs<K...>) {
  using State = Moments<Real, !is_same<G, void>>;
  constexpr int INPUTS = sizeof...(In), STATES = ACROSS ? WIDTH : 1;
  // From the end backwards, so that the L2 cache holds the start when the next pass begins.
  Index part = Index(gridDim.x - 1 - blockIdx.x);
  const Index slot = launch.tiles.take(part) * Index(launch.tile.lanes) + launch.tile.lane();
  const bool active = launch.tile.has_thread() && slot < launch.cells.size;
  const auto cell = launch.cells.locate(active ? slot : 0);
  const Index step = Index(launch.tile.members), start = part * Index(launch.span);
  const Index first = start + launch.tile.member();
  const Index end = active ? min(start + Index(launch.span), Index(launch.inner.size)) : 0;

  State states[STATES];
  int count = 0;
  for (Index at = first; at < end; at += step * ITEMS) {
    // Past the end a thread loads its first chunk again, so that no branch separates the loads.
    Values<Real, WIDTH> values[ITEMS];
    UNROLL(i, ITEMS) {
      const auto offsets = launch.inner.locate(at + i * step < end ? at + i * step : at);
      values[i] = evaluate<X, G, Real, WIDTH>(
          load<In, WIDTH>(launch.data[K], cell.of[K] + (In::is_invariant ? 0 : offsets.of[K]),
                          Index(launch.chunk_strides[K]), Index(WIDTH))...);
    }
    if (CENTERED && at == first) {
      constexpr Real SHARE = Real(STATES) / (ITEMS * WIDTH);
      UNROLL(i, ITEMS) UNROLL(j, WIDTH) states[j % STATES].center += values[i].x[j] * SHARE;
      UNROLL(s, STATES) states[s].center = as_center(states[s].center);
    }
    UNROLL(i, ITEMS) if (at + i * step < end) {
      UNROLL(j, WIDTH) states[j % STATES].take(values[i].x[j], values[i].g[j]);
      count += WIDTH / STATES;
    }
  }

  UNROLL(s, STATES) states[s].count = count;
  launch.tile.reduce(states, [](State a, State b) { return merged<CENTERED>(a, b); });
  if (!active || launch.tile.member() != 0) return;
  State* out = static_cast<State*>(launch.data[INPUTS]) + cell.of[INPUTS] + part;
  UNROLL(s, STATES) out[s * launch.chunk_strides[INPUTS]] = states[s];
}

// `Positions` is Inputs<0, ..., sizeof...(In) - 1>.
template <class X, class G, bool CENTERED, class Real, class Index, bool ACROSS, int WIDTH,
          int ITEMS, int CELLS, int INNER, class Positions, class... In>
__global__ void __launch_bounds__(THREADS)
    moments(const MomentsLaunch<ACROSS, CELLS, INNER, sizeof...(In)> launch) {
  wait_for_prior_grid();
  sum_part<X, G, CENTERED, Real, Index, ACROSS, WIDTH, ITEMS, CELLS, INNER, In...>(launch,
                                                                                   Positions{});
}

// ---- The second pass.

struct CoefficientsLaunch {
  void *states, *scale, *bias, *results[2], *coefficients;
  double eps;
  int64 slices, cells, length;  // the last two are a slice's
  Count groups, parts;
  int64 scale_stride, bias_stride, result_strides[2];
  int64 plane;  // the distance between two kinds of coefficient
};

// Writes, for each cell, the planes center, gain and offset, and with GRADIENT slope and base:
//
//   y  = (x - center) * gain + offset
//   dx = g * gain + (x - center) * slope + base
//
// The two results are a slice's mean and variance, or with GRADIENT its dbias and dscale. A
// gradient has none where slices share a parameter: each state's `products` becomes its share of
// dscale.
template <bool CENTERED, bool GRADIENT, class Real, class Scale, class Bias, class First,
          class Second, class Index, int SIZE>
__global__ void coefficients(const CoefficientsLaunch launch) {
  wait_for_prior_grid();
  using State = Moments<Real, GRADIENT>;
  using Group = ThreadGroups<ALONG, THREADS, SIZE, 1, 1>;
  const int64 slice = int64(blockIdx.x) * Group::PER_BLOCK + Group::group();
  const int cells = slice < launch.slices ? int(launch.cells) : 0;
  const int count = cells * launch.parts.size;
  Index sample = Index(slice);
  const int64 first_channel = launch.groups.take(sample) * cells;
  State* states = static_cast<State*>(launch.states) + slice * count;
  const Real share = 1 / Real(launch.length);
  const auto scale = [&](int cell) {
    const int64 at = (first_channel + cell) * launch.scale_stride;
    return PerChannel<Scale>::read(launch.scale, at, Real(1));
  };
#define EACH_STATE(i) _Pragma("unroll 4") for (int i = Group::member(); i < count; i += SIZE)

  // A thread's first cell's parameters are loaded here, to be in flight together with the states.
  const auto bias = [&](int cell) {
    const int64 at = (first_channel + cell) * launch.bias_stride;
    return PerChannel<Bias>::read(launch.bias, at, Real(0));
  };
  int cell = Group::member();
  Real own_scale = cell < cells ? scale(cell) : 0, own_bias = cell < cells ? bias(cell) : 0;

  Real center = 0;
  if constexpr (CENTERED) {
    Sums<Real, 1> mean = {};
    EACH_STATE(i) mean.at[0] += states[i].center * (states[i].count * share);
    center = as_center(mean.template over<Group>().at[0]);
  }
  enum { DEVIATIONS, SQUARES, GRADIENTS, PRODUCTS, SCALED_GRADIENTS, SCALED_PRODUCTS };
  Sums<Real, GRADIENT ? 6 : 2> sums = {};
  EACH_STATE(i) {
    State state = states[i];
    if (CENTERED) state.move_center(center);
    sums.at[DEVIATIONS] += state.deviations, sums.at[SQUARES] += state.squares;
    if constexpr (GRADIENT) {
      const Real factor = scale(launch.parts.divider.divide(i, launch.parts.size));
      sums.at[GRADIENTS] += state.gradients, sums.at[SCALED_GRADIENTS] += factor * state.gradients;
      sums.at[PRODUCTS] += state.products, sums.at[SCALED_PRODUCTS] += factor * state.products;
    }
  }
  sums = sums.template over<Group>();
  const Statistics<CENTERED, Real> statistics(sums.at[DEVIATIONS], sums.at[SQUARES], share,
                                              launch.eps);
  const Real rstd = statistics.rstd, excess = statistics.excess;

  Real results[] = {center + excess, statistics.variance}, slope = 0, base = 0;
  if constexpr (GRADIENT) {
    results[0] = sums.at[GRADIENTS];
    results[1] = statistics.projection(sums.at[GRADIENTS], sums.at[PRODUCTS]);
    const Real gradients = sums.at[SCALED_GRADIENTS];
    slope = -statistics.projection(gradients, sums.at[SCALED_PRODUCTS]) * share * rstd * rstd;
    base = CENTERED ? -gradients * share * rstd - excess * slope : 0;
    if (is_same<First, void> && is_same<Second, void>) EACH_STATE(i) {
      State state = states[i];
      if (CENTERED) state.move_center(center);
      states[i].products = statistics.projection(state.gradients, state.products);
    }
  }
  if (cells && Group::member() == 0) {
    PerChannel<First>::write(launch.results[0], slice * launch.result_strides[0], results[0]);
    PerChannel<Second>::write(launch.results[1], slice * launch.result_strides[1], results[1]);
  }
  while (cell < cells) {
    const Real gain = rstd * own_scale, offset = CENTERED ? own_bias - excess * gain : own_bias;
    const Real planes[] = {center, gain, offset, slope, base};
    Real* out = static_cast<Real*>(launch.coefficients) + slice * cells + cell;
    UNROLL(k, GRADIENT ? 5 : 3) out[k * launch.plane] = planes[k];
    if ((cell += SIZE) < cells) own_scale = scale(cell), own_bias = bias(cell);
  }
}

// ---- The parameters' gradients.

// The operands are the pairs, dbias and dscale.
template <int RANK> struct ParametersLaunch {
  void* data[3];
  Tile<true> tile;
  Axes<RANK, 3> parameters;
  Axes<2, 1> shares;
};

// Adds up each parameter's shares, which are pairs of dbias and dscale.
template <class Real, class Dbias, class Dscale, class Index, int RANK>
__global__ void __launch_bounds__(THREADS) sum_parameters(const ParametersLaunch<RANK> launch) {
  wait_for_prior_grid();
  using Pair = Sums<Real, 2>;
  constexpr int ITEMS = 8;
  const Index slot = Index(blockIdx.x) * Index(launch.tile.lanes) + launch.tile.lane();
  const bool active = launch.tile.has_thread() && slot < launch.parameters.size;
  const auto offsets = launch.parameters.locate(active ? slot : 0);
  const Real* pairs = static_cast<const Real*>(launch.data[0]) + offsets.of[0];
  const Index count = active ? Index(launch.shares.size) : 0, step = Index(launch.tile.members);

  Pair totals[1] = {};
  for (Index at = launch.tile.member(); at < count; at += ITEMS * step) {
    Chunk<Real, 2> items[ITEMS] = {};
    UNROLL(i, ITEMS) if (at + i * step < count) {
      items[i] = read_chunk<2>(pairs + launch.shares.locate(at + i * step).of[0]);
    }
    UNROLL(i, ITEMS) UNROLL(k, 2) totals[0].at[k] += items[i].at[k];
  }
  launch.tile.reduce(totals, [](Pair a, Pair b) { return Pair::add(a, b); });
  if (!active || launch.tile.member() != 0) return;
  PerChannel<Dbias>::write(launch.data[1], offsets.of[1], totals[0].at[0]);
  PerChannel<Dscale>::write(launch.data[2], offsets.of[2], totals[0].at[1]);
}
