// Recurrent layers. A launch takes one step of both directions, so only the order of the launches
// separates the steps.

// A GRU that resets h before the product needs all of its reset gates first, and so two launches.
enum Cell { RNN, GRU, LSTM, GRU_GATES, GRU_STATE };

// How an operand of up to three axes lies in memory.
struct Layout {
  int64 itemsize;  // 0 if the operand is absent
  int64 strides[3];

  __device__ int64 offset(int64 i, int64 j = 0, int64 k = 0) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }

  // An absent operand is all zeros, and a bias may be in the widened type.
  template <class T>
  __device__ Wide<T> read(const void* data, int64 i, int64 j, int64 k = 0) const {
    if (itemsize == 0) return 0;
    if (itemsize == sizeof(T)) return widen(static_cast<const T*>(data)[offset(i, j, k)]);
    return static_cast<const Wide<T>*>(data)[offset(i, j, k)];
  }

  template <class T>
  __device__ void write(void* data, int64 i, int64 j, int64 k, Wide<T> value) const {
    if (itemsize != 0) static_cast<T*>(data)[offset(i, j, k)] = convert<T>(value);
  }
};

struct Launch {
  const void* projected;  // x @ w.T, widened: [step][sample][pass][gate][unit]
  // Widened planes of [pass][sample][unit]. The steps read h from planes 0 and 1 in turn, and write
  // the other. Plane 2 is an LSTM's c. GRU_GATES leaves the reset h there, and z in plane 3.
  void* state;
  int64* ends;  // each sample's length, at most `steps`
  const void *r, *bias, *recurrent_bias, *h, *c, *lengths, *peepholes;
  void *y, *last_h, *last_c;
  int64 step;
  float64 clip;
  int64 steps, passes, batch, units;
  int64 is_reversed;  // of the first pass; a second always is
  struct {
    Layout r, bias, recurrent_bias, h, c, lengths, peepholes, y, last_h, last_c;
  } of;
};

// A thread takes one element of the state. Without any step, that is the last state too.
template <class T, class Length> __global__ void first_state(const Launch launch) {
  wait_for_prior_grid();
  const int64 at = global_thread(), plane = launch.passes * launch.batch * launch.units;
  if (at >= plane) return;
  const int64 unit = at % launch.units, row = at / launch.units;
  const int64 sample = row % launch.batch, pass = row / launch.batch;
  const Wide<T> h = launch.of.h.read<T>(launch.h, pass, sample, unit);
  const Wide<T> c = launch.of.c.read<T>(launch.c, pass, sample, unit);
  Wide<T>* state = static_cast<Wide<T>*>(launch.state);
  state[at] = h;
  if (launch.of.last_c.itemsize != 0) state[2 * plane + at] = c;
  if (launch.steps == 0) {
    launch.of.last_h.write<T>(launch.last_h, pass, sample, unit, h);
    launch.of.last_c.write<T>(launch.last_c, pass, sample, unit, c);
  }
  if (pass == 0 && unit == 0) {
    const Length* lengths = static_cast<const Length*>(launch.lengths);
    int64 end = launch.steps;
    if (launch.of.lengths.itemsize != 0) {
      end = min(end, convert<int64>(lengths[launch.of.lengths.offset(sample)]));
    }
    launch.ends[sample] = end;
  }
}

// The activation of a gate's bounded input. NaN stays NaN.
template <class Activation, class Real> __device__ Real gate(Real sum, Real clip) {
  return Activation::apply(nullptr, sum < -clip ? -clip : sum > clip ? clip : sum);
}

// Multiplies GATES rows, `pitch` apart, with TILE vectors, of which only the first `count` exist.
// Lane j gets the products with vector j. The whole warp must call it.
template <int TILE, int GATES, class T, class Real>
__device__ void multiply_rows(const T* rows, int64 pitch, const Real* vectors, int count, int units,
                              Real (&products)[GATES]) {
  const int lane = threadIdx.x % 32;
  Real sums[GATES][TILE] = {};
#pragma unroll 4
  for (int k = lane; k < units; k += 32) {
    Real weights[GATES], values[TILE];
    UNROLL(g, GATES) weights[g] = widen(rows[g * pitch + k]);
    UNROLL(j, TILE) values[j] = vectors[int64(min(j, count - 1)) * units + k];
    UNROLL(g, GATES) UNROLL(j, TILE) sums[g][j] += weights[g] * values[j];
  }
  UNROLL(g, GATES) UNROLL(j, TILE) {
    UNROLL(i, 5) sums[g][j] += __shfl_xor_sync(WHOLE_WARP, sums[g][j], 16 >> i);
    if (j == 0 || j == lane) products[g] = sums[g][j];
  }
}

// A warp takes one hidden unit of TILE samples, and then a lane applies the cell for each of those.
// F, G and H are the activations.
template <Cell CELL, class T, int TILE, class F, class G = F, class H = G>
__global__ void step(const Launch launch) {
  wait_for_prior_grid();
  using Real = Wide<T>;
  // Of the cell's ALL gates, this launch takes GATES, from FIRST on.
  constexpr int ALL = CELL == RNN ? 1 : CELL == LSTM ? 4 : 3, FIRST = CELL == GRU_STATE ? 2 : 0;
  constexpr int GATES = CELL == GRU_GATES ? 2 : ALL - FIRST;
  const int64 units = launch.units, batch = launch.batch, tiles = (batch + TILE - 1) / TILE;
  const int64 warp = global_thread() / 32, unit = warp % units, tile = warp / units;
  const int64 pass = tile / tiles, first = tile % tiles * TILE;
  if (pass >= launch.passes) return;
  const int lane = threadIdx.x % 32, count = min(batch - first, int64(TILE));
  const int64 sample = first + min(lane, count - 1);
  // A reversed pass keeps its first state until it comes to a sample's end.
  const int64 t = pass == 1 || launch.is_reversed ? launch.steps - 1 - launch.step : launch.step;
  const int64 plane = launch.passes * batch * units, at = (pass * batch + sample) * units + unit;
  Real* state = static_cast<Real*>(launch.state);
  const Real* old = state + launch.step % 2 * plane;

  // These loads come first, so that they are in flight during the products.
  const Real* projected = static_cast<const Real*>(launch.projected) +
                          ((t * batch + sample) * launch.passes + pass) * ALL * units;
  Real inputs[GATES], biases[GATES], recalled[GATES];
  UNROLL(g, GATES) {
    const int64 row = (FIRST + g) * units + unit;
    inputs[g] = projected[row] + launch.of.bias.read<T>(launch.bias, pass, row);
    biases[g] = ALL == 3 ? launch.of.recurrent_bias.read<T>(launch.recurrent_bias, pass, row) : 0;
  }
  const bool is_within = t < launch.ends[sample];
  const Real old_h = old[at], clip = launch.clip;

  const T* rows = static_cast<const T*>(launch.r) + launch.of.r.offset(pass, FIRST * units + unit);
  const Real* source = CELL == GRU_STATE ? state + 2 * plane : old;
  const Real* vectors = source + (pass * batch + first) * units;
  multiply_rows<TILE>(rows, launch.of.r.offset(0, units), vectors, count, units, recalled);
  if (lane >= count) return;
  Real sums[GATES];
  UNROLL(g, GATES) recalled[g] += biases[g], sums[g] = inputs[g] + recalled[g];

  if constexpr (CELL == GRU_GATES) {
    state[2 * plane + at] = gate<F>(sums[0], clip) * old_h;
    state[3 * plane + at] = gate<F>(sums[1], clip);
  } else {
    const bool is_last = launch.step == launch.steps - 1;
    Real h;
    if constexpr (CELL == RNN) {
      h = gate<F>(sums[0], clip);
    } else if constexpr (CELL == GRU) {
      const Real reset = gate<F>(sums[0], clip), update = gate<F>(sums[1], clip);
      h = (1 - update) * gate<G>(inputs[2] + reset * recalled[2], clip) + update * old_h;
    } else if constexpr (CELL == GRU_STATE) {
      const Real update = state[3 * plane + at];
      h = (1 - update) * gate<G>(sums[0], clip) + update * old_h;
    } else {
      const Layout& peepholes = launch.of.peepholes;
      const Real old_c = state[2 * plane + at];
      if (peepholes.itemsize != 0) {
        UNROLL(g, 2) sums[g] += peepholes.read<T>(launch.peepholes, pass, g * units + unit) * old_c;
      }
      Real c = gate<F>(sums[1], clip) * old_c + gate<F>(sums[0], clip) * gate<G>(sums[2], clip);
      if (peepholes.itemsize != 0) {
        sums[3] += peepholes.read<T>(launch.peepholes, pass, 2 * units + unit) * c;
      }
      h = gate<F>(sums[3], clip) * H::apply(nullptr, c);
      if (!is_within) c = old_c;
      state[2 * plane + at] = c;
      if (is_last) launch.of.last_c.write<T>(launch.last_c, pass, sample, unit, c);
    }
    launch.of.y.write<T>(launch.y, t, sample, pass * units + unit, is_within ? h : 0);
    if (!is_within) h = old_h;
    state[(launch.step + 1) % 2 * plane + at] = h;
    if (is_last) launch.of.last_h.write<T>(launch.last_h, pass, sample, unit, h);
  }
}
