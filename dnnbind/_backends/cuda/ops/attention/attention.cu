// Attention in tiles, with an online softmax, so that the scores never reach global memory. The
// gradient takes one launch for dq and one for dk and dv, and so needs no atomic additions.

// Its error is 2 ulp plus about |x| ulp, which matters only for weights that are negligible.
__device__ float weight_of(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504f));
  return power;
}
__device__ double weight_of(double x) { return exp(x); }

// The softmax of one row, whose scores come a tile at a time.
template <class Tiles> struct OnlineSoftmax {
  using Real = typename Tiles::Real;
  Real peak = lowest<Real>();
  Real partial_total = 0;  // of this thread's weights

  // What is subtracted from the scores. It is finite for a row with nothing to attend to so far.
  __device__ Real shift() const { return peak == lowest<Real>() ? 0 : peak; }

  // Turns scores into weights, and rescales the sums of earlier tiles to match. With `is_final`,
  // the peak is the row's log-sum-exp, and stays.
  __device__ __forceinline__ void update(Real (&scores)[Tiles::SCORES], Real (&sums)[Tiles::SUMS],
                                         bool is_final = false) {
    const Real before = peak;
    UNROLL(j, Tiles::SCORES) peak = fmax(peak, scores[j]);
    peak = Tiles::combine(peak, [](Real a, Real b) { return fmax(a, b); });
    if (is_final) peak = before;
    const Real decay = weight_of(before - shift());
    UNROLL(j, Tiles::SUMS) sums[j] *= decay;
    partial_total *= decay;
    UNROLL(j, Tiles::SCORES) partial_total += scores[j] = weight_of(scores[j] - shift());
  }
};

template <class Real> __device__ Real inverse_or_zero(Real x) { return x == 0 ? 0 : 1 / x; }

template <class Tiles, int MIN_BLOCKS>
__global__ void __launch_bounds__(BLOCK, MIN_BLOCKS) attend(const Launch launch) {
  wait_for_prior_grid();
  using Real = typename Tiles::Real;
  __shared__ typename Tiles::Shared shared;
  const Tiles tiles(launch, shared, Q);
  OnlineSoftmax<Tiles> rows[Tiles::HEIGHT];
  typename Tiles::Sums y = {};

  for (typename Tiles::Index first = 0; first < tiles.visible_keys(); first += Tiles::COLUMNS) {
    typename Tiles::Scores tile;
    tiles.template scores<Q>(tile, first);
    UNROLL(i, Tiles::HEIGHT) rows[i].update(tile[i], y[i]);
    tiles.set_weights(tile);
    tiles.accumulate(y, tiles.data(V), first);
  }

  const auto stats = tiles.template matrix<Real>(STATS);
  UNROLL(i, Tiles::HEIGHT) {
    const Real total = Tiles::row_sum(rows[i].partial_total);
    tiles.write(Y, i, y[i], inverse_or_zero(total));
    if (tiles.writes_row(STATS, i)) stats(tiles.top + Tiles::row(i), 0) = rows[i].peak + log(total);
  }
}

// What the first launch of the gradient tells the second about a query. A weight is
// exp(score - SHIFT) * FACTOR, and the gradient of its score is weight * (dy . v - DY_DOT_Y).
enum Norm { SHIFT, FACTOR, DY_DOT_Y };

// Empty and saturated rows cannot use their stats, and are normalized as in the forward pass.
template <class Tiles, int MIN_BLOCKS>
__global__ void __launch_bounds__(BLOCK, MIN_BLOCKS) query_gradient(const Launch launch) {
  wait_for_prior_grid();
  using Real = typename Tiles::Real;
  using Index = typename Tiles::Index;
  __shared__ typename Tiles::Shared shared;
  const Tiles tiles(launch, shared, Q);
  const auto dy = tiles.data(DY), y = tiles.data(Y);
  OnlineSoftmax<Tiles> rows[Tiles::HEIGHT];
  bool has_stats[Tiles::HEIGHT];
  Real dy_dot_y[Tiles::HEIGHT] = {};

#pragma unroll 1
  for (Index column = Tiles::column(); column < y.columns; column += 32) {
    UNROLL(i, Tiles::HEIGHT) {
      const Index query = tiles.top + Tiles::row(i);
      const auto a = dy.read(query, column), b = y.read(query, column);
      UNROLL(c, 4) dy_dot_y[i] += widen(a.at[c]) * widen(b.at[c]);
    }
  }
  UNROLL(i, Tiles::HEIGHT) {
    const Index query = min(tiles.top + Tiles::row(i), y.rows - 1);
    const Real stats = tiles.template matrix<Real>(STATS)(query, 0);
    has_stats[i] = fabs(stats) < scalar<Real>(launch.saturated);
    if (has_stats[i]) rows[i].peak = stats;
    dy_dot_y[i] = Tiles::row_sum(dy_dot_y[i]);
  }

  typename Tiles::Sums dq = {};
  for (Index first = 0; first < tiles.visible_keys(); first += Tiles::COLUMNS) {
    typename Tiles::Scores tile;
    tiles.template scores<Q>(tile, first);
    UNROLL(i, Tiles::HEIGHT) rows[i].update(tile[i], dq[i], has_stats[i]);
    tiles.set_weights(tile);
    tiles.dots(tile, dy, tiles.data(V), first);
    UNROLL(i, Tiles::HEIGHT) UNROLL(j, Tiles::SCORES) tile[i][j] -= dy_dot_y[i];
    tiles.scale_weights(tile);
    tiles.accumulate(dq, tiles.data(K), first);
  }

  const auto norms = tiles.template matrix<Real>(NORMS);
  UNROLL(i, Tiles::HEIGHT) {
    const Real total = Tiles::row_sum(rows[i].partial_total);
    const Real factor = has_stats[i] ? 1 : inverse_or_zero(total);
    tiles.write(DQ, i, dq[i], factor * tiles.scale());
    if (!tiles.writes_row(NORMS, i)) continue;
    const Index query = tiles.top + Tiles::row(i);
    norms(query, SHIFT) = rows[i].shift();
    norms(query, FACTOR) = factor;
    norms(query, DY_DOT_Y) = dy_dot_y[i];
  }
}

// A block's rows are keys. It walks the queries of each head that shares them.
template <class Tiles, int MIN_BLOCKS>
__global__ void __launch_bounds__(BLOCK, MIN_BLOCKS) key_gradients(const Launch launch) {
  wait_for_prior_grid();
  using Real = typename Tiles::Real;
  using Index = typename Tiles::Index;
  __shared__ typename Tiles::Shared shared;
  const Tiles tiles(launch, shared, K);
  const Index queries = tiles.length(Q);
  typename Tiles::Sums dk = {}, dv = {};

  for (Index member = 0; member < Index(launch.group); ++member) {
    for (Index first = launch.causal ? tiles.top : 0; first < queries; first += Tiles::COLUMNS) {
      const auto norm = [&](int j, Norm which) {
        const Index query = min(first + Tiles::column(j), queries - 1);
        return tiles.template matrix<Real, true>(NORMS, member)(query, which);
      };
      typename Tiles::Scores tile;
      tiles.template scores<K>(tile, first, member);
      UNROLL(j, Tiles::SCORES) {
        const Real shift = norm(j, SHIFT), factor = norm(j, FACTOR);
        UNROLL(i, Tiles::HEIGHT) tile[i][j] = weight_of(tile[i][j] - shift) * factor;
      }
      tiles.set_weights(tile);
      tiles.accumulate(dv, tiles.data(DY, member), first);
      tiles.dots(tile, tiles.data(V, member), tiles.data(DY, member), first);
      UNROLL(j, Tiles::SCORES) {
        const Real dy_dot_y = norm(j, DY_DOT_Y);
        UNROLL(i, Tiles::HEIGHT) tile[i][j] -= dy_dot_y;
      }
      tiles.scale_weights(tile);
      tiles.accumulate(dk, tiles.data(Q, member), first);
    }
  }

  UNROLL(i, Tiles::HEIGHT) {
    tiles.write(DK, i, dk[i], tiles.scale());
    tiles.write(DV, i, dv[i], 1);
  }
}

// ---- Saturated rows, for cuDNN's gradient; see fused.py.

struct SaturatedRows {
  const float* stats;
  const void* mask;
  float *new_stats, *shares;
  uint64 saturated, floor;  // the bits of doubles
  int64 causal, keys, rows;
  Count queries, heads;
  int64 stats_strides[3], mask_strides[3];  // for the batch, the heads and the queries
};

// Where the largest mask that a query sees is the floor, its stats become the floor, and its share
// is 1 over the keys that have it. A thread takes a row, and a warp searches those that may be so.
template <class Mask> __global__ void share_saturated_rows(const SaturatedRows launch) {
  wait_for_prior_grid();
  const int row = int(min(global_thread(), launch.rows - 1)), lane = threadIdx.x % 32;
  int batch = row;
  const int query = launch.queries.take(batch), head = launch.heads.take(batch);
  const auto offset = [&](const int64(&strides)[3]) {
    return int(batch * strides[0] + head * strides[1] + query * strides[2]);
  };
  const float floor = scalar<float>(launch.floor);
  const int seen = int(launch.causal ? min(launch.keys, int64(query) + 1) : launch.keys);
  float stats = launch.stats[offset(launch.stats_strides)], share = 1;

  const bool is_low = stats <= -scalar<float>(launch.saturated) / 2 && stats != lowest<float>();
  for (uint32 left = __ballot_sync(WHOLE_WARP, is_low); left; left &= left - 1) {
    const int owner = __ffs(left) - 1, keys = __shfl_sync(WHOLE_WARP, seen, owner);
    const int start = __shfl_sync(WHOLE_WARP, offset(launch.mask_strides), owner);
    int count = 0;
    bool has_higher = false;
    for (int key = lane; key < keys; key += 32) {
      const float added = widen(static_cast<const Mask*>(launch.mask)[start + key]);
      count += added == floor;
      has_higher |= added > floor;
    }
    for (int lanes = 1; lanes < 32; lanes *= 2) count += shuffled(count, lanes);
    has_higher = __any_sync(WHOLE_WARP, has_higher);
    if (lane == owner && count && !has_higher) stats = floor, share = 1.0f / count;
  }
  if (global_thread() < launch.rows) launch.new_stats[row] = stats, launch.shares[row] = share;
}
