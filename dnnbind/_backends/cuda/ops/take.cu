// A gather and a scatter along an axis. Indices are clamped, so none can reach out of bounds.

// A *stray* index is one that is out of range, and is not to be clipped.
struct Position {
  int64 clamped;
  bool is_stray;
};

template <class Pick> __device__ Position position_of(Pick given, int64 length, bool wraps) {
  const int64 pick = convert<int64>(given), wanted = wraps && pick < 0 ? pick + length : pick;
  const int64 clamped = max(0ll, min(wanted, length - 1));
  return {clamped, wraps && clamped != wanted};
}

template <int RANK> struct Launch {
  const void* in;
  const void* indices;
  void* out;
  int64 length, stride;  // of the axis in the input
  int64 wraps;
  int64 filler;  // the bits that a stray index takes
  Axes<RANK, 3> axes;  // of the output, the input and the indices
};

template <class T, class Pick, class Index, int RANK, int WIDTH>
__global__ void take(const Launch<RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  const Pick given = static_cast<const Pick*>(launch.indices)[offsets.of[2]];
  const Position pick = position_of(given, launch.length, launch.wraps);
  const T* entry = static_cast<const T*>(launch.in) + offsets.of[1] + pick.clamped * launch.stride;
  T* out = static_cast<T*>(launch.out) + offsets.of[0];
  if (pick.is_stray) UNROLL(j, WIDTH) out[j] = T(launch.filler);
  else write_chunk(out, read_chunk<WIDTH>(entry));
}

// ---- The rules of a scatter. Each has a state with an identity, `none`, and a `merge` of an
// earlier state with a later one. `spoiled` is the state of a stray index, for floats.

__device__ float not_a_number() { return __uint_as_float(0x7fffffff); }

// A rule that merges the old value like an update.
template <class T, class Rule> struct Reducing {
  using State = Wide<T>;
  __device__ static State of(T x) { return widen(x); }
  __device__ static State spoiled() { return convert<State>(not_a_number()); }
  __device__ static T applied(T old, State more) { return convert<T>(Rule::merge(of(old), more)); }
};

template <class T> struct Add : Reducing<T, Add<T>> {
  using State = Wide<T>;
  __device__ static State none() { return 0; }
  __device__ static State merge(State a, State b) { return State(wrapping(a) + wrapping(b)); }
};

template <class T> struct Multiply : Reducing<T, Multiply<T>> {
  using State = Wide<T>;
  __device__ static State none() { return 1; }
  __device__ static State merge(State a, State b) { return State(wrapping(a) * wrapping(b)); }
};

template <class T> struct Max : Reducing<T, Max<T>> {
  using State = Wide<T>;
  __device__ static State none() { return lowest<State>(); }
  __device__ static State merge(State a, State b) { return a > b || a != a ? a : b; }
};

template <class T> struct Min : Reducing<T, Min<T>> {
  using State = Wide<T>;
  __device__ static State none() {
    if constexpr (is_float<T>) {
      return -lowest<State>();
    } else {
      return State(~uint64(lowest<State>()));
    }
  }
  __device__ static State merge(State a, State b) { return a < b || a != a ? a : b; }
};

// The last update of the highest rank wins, and keeps its bits.
template <class T> struct Replace {
  struct State {
    T value;
    uint8 rank;
  };
  static_assert(sizeof(State) == 2 * sizeof(T), "the lowering reserves that much for a node");
  __device__ static State none() { return {T(), 0}; }
  __device__ static State of(T x) { return {x, 1}; }
  __device__ static State spoiled() { return {convert<T>(not_a_number()), 2}; }
  __device__ static State merge(State a, State b) { return b.rank >= a.rank ? b : a; }
  __device__ static T applied(T old, State state) { return state.rank ? state.value : old; }
};

// ---- The scatter. The clamped indices are sorted as keys, so that each entry's updates are one
// run, which one thread merges in order for each chunk of the entry. To keep that walk short, a
// tree holds the states of the aligned nodes of 32, 32^2, ... updates that lie within one run.

template <int RANK> struct Keys {
  const void* indices;
  void* keys;
  bool* strays;
  int64 length;
  Axes<RANK, 2> axes;  // of the keys and the indices
};

template <class Pick, class Key, class Index, int RANK>
__global__ void make_keys(const Keys<RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  const Pick given = static_cast<const Pick*>(launch.indices)[offsets.of[1]];
  const Position pick = position_of(given, launch.length, true);
  static_cast<Key*>(launch.keys)[offsets.of[0]] = pick.clamped;
  launch.strays[offsets.of[0]] = pick.is_stray;
}

constexpr int FANOUT_BITS = 5;

template <int PICKS, int RANK> struct Scatter {
  const void* keys;  // sorted
  const int64* order;  // each key's position among the indices
  const bool* strays;  // by that position
  const void* values;
  void* nodes;  // [node][chunk], level 1 first. Level 0 is the updates themselves.
  void* out;
  int64 levels;  // that `merge_nodes` is to have filled
  int64 stride;  // of the axis in the output
  Count chunks;  // of an entry
  Axes<PICKS, 2> picks;  // of the keys and the values
  Axes<RANK, 2> entry;  // of the output and the values
};

// What a thread sees of the tree: one chunk of each node.
template <class Rule, class T, class Index, int WIDTH, class Launch> struct Tree {
  using Totals = Chunk<typename Rule::State, WIDTH>;
  const Launch& launch;
  Index chunk;

  __device__ Totals* node(int level, Index number) const {
    for (int below = 1; below < level; ++below) number += launch.picks.size >> FANOUT_BITS * below;
    return static_cast<Totals*>(launch.nodes) + (number * launch.chunks.size + chunk);
  }

  __device__ Totals read(int level, Index number) const {
    if (level) return *node(level, number);
    const Index position = Index(launch.order[number]);
    const Index offset = launch.picks.locate(position).of[1] + launch.entry.locate(chunk).of[1];
    const auto stray = is_float<T> ? Rule::spoiled() : Rule::none();
    const auto update = read_chunk<WIDTH>(static_cast<const T*>(launch.values) + offset);
    Totals terms;
    UNROLL(j, WIDTH) terms.at[j] = launch.strays[position] ? stray : Rule::of(update.at[j]);
    return terms;
  }

  __device__ static Totals none() {
    Totals totals;
    UNROLL(j, WIDTH) totals.at[j] = Rule::none();
    return totals;
  }

  __device__ static void merge(Totals& totals, Totals more) {
    UNROLL(j, WIDTH) totals.at[j] = Rule::merge(totals.at[j], more.at[j]);
  }
};

// Fills the nodes of level `launch.levels` that lie within one run. No other node is ever read.
template <class Rule, class T, class Key, class Index, int WIDTH, int PICKS, int RANK>
__global__ void merge_nodes(const Scatter<PICKS, RANK> launch) {
  wait_for_prior_grid();
  const int level = launch.levels, shift = FANOUT_BITS * level;
  if (global_thread() >= (launch.picks.size >> shift) * launch.chunks.size) return;
  Index number = global_thread();
  const Index chunk = launch.chunks.take(number);
  const Tree<Rule, T, Index, WIDTH, Scatter<PICKS, RANK>> tree = {launch, chunk};
  const Key* keys = static_cast<const Key*>(launch.keys);
  if (keys[number << shift] != keys[((number + 1) << shift) - 1]) return;
  auto totals = tree.none();
#pragma unroll 8
  for (int child = 0; child < 1 << FANOUT_BITS; ++child) {
    tree.merge(totals, tree.read(level - 1, (number << FANOUT_BITS) + child));
  }
  *tree.node(level, number) = totals;
}

// The threads at the start of a run merge it into the output, by the largest nodes that fit.
template <class Rule, class T, class Key, class Index, int WIDTH, int PICKS, int RANK>
__global__ void merge_runs(const Scatter<PICKS, RANK> launch) {
  wait_for_prior_grid();
  if (global_thread() >= launch.picks.size * launch.chunks.size) return;
  Index at = global_thread();
  const Index chunk = launch.chunks.take(at);
  const Tree<Rule, T, Index, WIDTH, Scatter<PICKS, RANK>> tree = {launch, chunk};
  const Key* keys = static_cast<const Key*>(launch.keys);
  const Key key = keys[at];
  if (at && keys[at - 1] == key) return;
  const auto in_run = [&](int64 other) { return other < launch.picks.size && keys[other] == key; };

  T* entry = static_cast<T*>(launch.out) + launch.entry.locate(tree.chunk).of[0] +
             int64(key) * launch.stride;
  auto elements = read_chunk<WIDTH>(entry);
  auto totals = tree.none();
  do {
    int level = 0;
    for (; level < launch.levels; ++level) {
      const int64 last = (1ll << FANOUT_BITS * (level + 1)) - 1;
      if ((at & last) || !in_run(at + last)) break;
    }
    tree.merge(totals, tree.read(level, at >> FANOUT_BITS * level));
    at += Index(1) << FANOUT_BITS * level;
  } while (in_run(at));
  UNROLL(j, WIDTH) elements.at[j] = Rule::applied(elements.at[j], totals.at[j]);
  write_chunk(entry, elements);
}
