// Stable sorts of rows. Values move as they are, and their keys are derived where needed, so
// -0.0 and the bits of a NaN survive.

template <int BYTES> struct Unsigned { using Type = uint32; };
template <> struct Unsigned<8> { using Type = uint64; };
template <class T> using Key = typename Unsigned<sizeof(T)>::Type;

// As `Order` in sort.py. NaN comes last, except in LARGEST_FIRST.
enum Order : int64 { ASCENDING, DESCENDING, LARGEST_FIRST };

// An unsigned key of T's width that sorts in the requested order.
template <class T> __device__ Key<T> key_of(T x, Order order) {
  constexpr Key<T> SIGN = Key<T>(1) << (8 * sizeof(T) - 1), ALL = SIGN | (SIGN - 1);
  Key<T> key = 0;
  memcpy(&key, &x, sizeof(T));
  if constexpr (is_float<T>) {
    if (widen(x) != widen(x)) return order == LARGEST_FIRST ? 0 : ALL;
    key = key > SIGN ? key ^ ALL : key | SIGN;  // both zeros become SIGN
  } else if constexpr (T(-1) < T(0)) {
    key ^= SIGN;
  }
  return order == ASCENDING ? key : key ^ ALL;
}

// ---- Short rows: a bitonic network in shared memory. Positions break ties, which makes it stable.

// Sorts each run of `padded` slots, by a block with a thread for every two slots.
template <class K, class Position>
__device__ __forceinline__ void bitonic_sort(K* keys, Position* positions, int padded) {
  __syncthreads();
  for (int run = 2; run <= padded; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      const int low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
      const int high = gap == run / 2 ? low ^ (run - 1) : low + gap;
      const K a = keys[low], b = keys[high];
      const Position from_a = positions[low], from_b = positions[high];
      if (a > b || (a == b && from_a > from_b)) {
        keys[low] = b, keys[high] = a;
        positions[low] = from_b, positions[high] = from_a;
      }
      __syncthreads();
    }
  }
}

struct ShortRows {
  const void* in;
  void* values;
  int64* indices;
  int64 rows, length, padded;
  Order order;
};

// Each row is padded to a power of two: PADDED, or `launch.padded` if that is 0. A block of
// SLOTS / 2 threads sorts SLOTS slots.
template <class T, int PADDED, int SLOTS>
__global__ void __launch_bounds__(SLOTS / 2) sort_short(const ShortRows launch) {
  wait_for_prior_grid();
  __shared__ Key<T> keys[SLOTS];
  __shared__ uint16 positions[SLOTS];
  const int padded = PADDED ? PADDED : int(launch.padded);
  const int64 first_row = int64(blockIdx.x) * (SLOTS / padded);
  const T* in = static_cast<const T*>(launch.in);
  for (int slot = threadIdx.x; slot < SLOTS; slot += SLOTS / 2) {
    const int64 row = first_row + slot / padded, at = slot % padded;
    const bool real = row < launch.rows && at < launch.length;
    keys[slot] = real ? key_of(in[row * launch.length + at], launch.order) : ~Key<T>(0);
    positions[slot] = at;
  }
  bitonic_sort(keys, positions, padded);
  for (int slot = threadIdx.x; slot < SLOTS; slot += SLOTS / 2) {
    const int64 row = first_row + slot / padded, at = slot % padded, start = row * launch.length;
    if (row >= launch.rows || at >= launch.length) continue;
    static_cast<T*>(launch.values)[start + at] = in[start + positions[slot]];
    launch.indices[start + at] = positions[slot];
  }
}

// The first k entries of each strided row, found by sorting its candidates: the elements of some
// segments of the row, and then all from position `rest` on.
template <int RANK> struct Selection {
  const void* in;
  void* values;
  int64* indices;
  const int64* segments;  // their numbers
  int64 k, candidates, padded;
  Order order;
  int64 in_segments;  // how many of the candidates lie in the segments
  int64 shift;  // the base-2 logarithm of a segment's length
  int64 rest;
  int64 steps[4];  // along a row of each of the four arrays
  Axes<RANK, 4> rows;
};

template <class T, class Index, int SLOTS, int RANK>
__global__ void __launch_bounds__(SLOTS / 2) sort_candidates(const Selection<RANK> launch) {
  wait_for_prior_grid();
  __shared__ Key<T> keys[SLOTS];
  __shared__ Index positions[SLOTS];
  const int padded = launch.padded, shift = launch.shift;
  const Index first_row = Index(blockIdx.x) * (SLOTS / padded);
  const T* in = static_cast<const T*>(launch.in);
  for (int slot = threadIdx.x; slot < SLOTS; slot += SLOTS / 2) {
    const Index row = first_row + slot / padded, at = slot & (padded - 1);
    keys[slot] = ~Key<T>(0), positions[slot] = ~lowest<Index>();
    if (row >= launch.rows.size || at >= launch.candidates) continue;
    const auto offsets = launch.rows.locate(row);
    Index position = launch.rest + at - launch.in_segments;
    if (at < launch.in_segments) {
      const Index segment = launch.segments[offsets.of[3] + (at >> shift) * launch.steps[3]];
      position = segment << shift | (at & ((1 << shift) - 1));
    }
    keys[slot] = key_of(in[offsets.of[0] + position * launch.steps[0]], launch.order);
    positions[slot] = position;
  }
  bitonic_sort(keys, positions, padded);
  for (int slot = threadIdx.x; slot < SLOTS; slot += SLOTS / 2) {
    const Index row = first_row + slot / padded, at = slot & (padded - 1);
    if (row >= launch.rows.size || at >= launch.k) continue;
    const auto offsets = launch.rows.locate(row);
    const T value = in[offsets.of[0] + positions[slot] * launch.steps[0]];
    static_cast<T*>(launch.values)[offsets.of[1] + at * launch.steps[1]] = value;
    launch.indices[offsets.of[2] + at * launch.steps[2]] = positions[slot];
  }
}

// ---- Long rows: a radix sort, one byte per pass. Each pass builds a digit histogram of every
// tile, scans the counts into offsets, and scatters the elements.

constexpr int DIGITS = 256, WARPS = DIGITS / 32;  // a block has one thread per digit

struct Pass {
  const void* in;
  const void* in_indices;  // unused in the first pass, where an index is a position
  void* out;
  void* out_indices;
  void* counts;  // [row][tile][digit]
  void* totals;  // [row][digit]
  int64 length, tiles, shift;
  Order order;

  template <class T> __device__ int digit(T x) const {
    return key_of(x, order) >> shift & 255;
  }
};

// A block-wide exclusive scan, which also sets `total`. The whole block must call it.
template <class Count> __device__ Count exclusive_scan(Count value, Count& total) {
  __shared__ Count warp_totals[WARPS];
  Count through = value;
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const Count earlier = __shfl_up_sync(WHOLE_WARP, through, lanes);
    if (threadIdx.x % 32 >= lanes) through += earlier;
  }
  __syncthreads();  // the last call's readers are done
  if (threadIdx.x % 32 == 31) warp_totals[threadIdx.x / 32] = through;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) {
    if (warp == threadIdx.x / 32) through += total;
    total += warp_totals[warp];
  }
  return through - value;
}

template <class T, class Index, int ITEMS>
__global__ void __launch_bounds__(DIGITS) count_digits(const Pass pass) {
  wait_for_prior_grid();
  __shared__ int counts[DIGITS];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const uint32 row = blockIdx.x / uint32(pass.tiles), tile = blockIdx.x % uint32(pass.tiles);
  const int64 first = int64(tile) * DIGITS * ITEMS;
  const int count = min(int64(DIGITS * ITEMS), pass.length - first);
  const T* in = static_cast<const T*>(pass.in) + row * pass.length + first;
  T items[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) items[i] = in[min(int(threadIdx.x) + i * DIGITS, count - 1)];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (threadIdx.x + i * DIGITS < count) atomicAdd(&counts[pass.digit(items[i])], 1);
  }
  __syncthreads();
  static_cast<Index*>(pass.counts)[int64(blockIdx.x) * DIGITS + threadIdx.x] = counts[threadIdx.x];
}

// A block scans one digit's counts across the tiles of one row, exclusively and in place.
template <class Index> __global__ void __launch_bounds__(DIGITS) sum_counts(const Pass pass) {
  wait_for_prior_grid();
  constexpr int RUN = 8;
  Index* counts = static_cast<Index*>(pass.counts) + blockIdx.x / DIGITS * pass.tiles * DIGITS +
                  blockIdx.x % DIGITS;
  Index done = 0;
  for (int64 start = 0; start < pass.tiles; start += DIGITS * RUN) {
    const int64 first = start + threadIdx.x * RUN;
    Index own[RUN], sum = 0, total;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      own[i] = first + i < pass.tiles ? counts[(first + i) * DIGITS] : 0;
      sum += own[i];
    }
    Index before = done + exclusive_scan(sum, total);
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (first + i < pass.tiles) counts[(first + i) * DIGITS] = before;
      before += own[i];
    }
    done += total;
  }
  if (threadIdx.x == 0) static_cast<Index*>(pass.totals)[blockIdx.x] = done;
}

// The lanes of the warp that have this lane's digit.
__device__ uint32 lanes_sharing(int digit) {
  uint32 peers = WHOLE_WARP;
#pragma unroll
  for (int bit = 1; bit < DIGITS; bit *= 2) {
    const uint32 set = __ballot_sync(WHOLE_WARP, digit & bit);
    peers &= digit & bit ? set : ~set;
  }
  return peers;
}

// Sorts a tile by digit in shared memory, so that each digit's stores are coalesced. Unless the
// counts are SUMMED already, the row has so few tiles that each block scans them itself.
template <class T, class Index, class OutIndex, int ITEMS, bool SUMMED>
__global__ void __launch_bounds__(DIGITS) move_digits(const Pass pass) {
  wait_for_prior_grid();
  __shared__ T values[DIGITS * ITEMS];
  __shared__ Index origins[DIGITS * ITEMS];
  __shared__ uint16 starts[WARPS][DIGITS];  // first counts, then offsets in the tile
  __shared__ Index shifts[DIGITS];  // from a slot in the tile to a position in the row
  const uint32 row = blockIdx.x / uint32(pass.tiles), tile = blockIdx.x % uint32(pass.tiles);
  const int64 row_start = row * pass.length;
  const Index first = Index(tile) * DIGITS * ITEMS;
  const int count = min(int64(DIGITS * ITEMS), pass.length - first);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = warp * 32 * ITEMS + lane;

  T items[ITEMS];
  Index indices[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const Index at = first + min(own + i * 32, count - 1);
    items[i] = static_cast<const T*>(pass.in)[row_start + at];
    indices[i] = pass.shift ? static_cast<const Index*>(pass.in_indices)[row_start + at] : at;
  }
  const Index* counts =
      static_cast<const Index*>(pass.counts) + row * pass.tiles * DIGITS + threadIdx.x;
  Index in_earlier_tiles = 0, in_row = 0;
  if constexpr (SUMMED) {
    in_earlier_tiles = counts[int64(tile) * DIGITS];
    in_row = static_cast<const Index*>(pass.totals)[int64(row) * DIGITS + threadIdx.x];
  } else {
    for (uint32 other = 0; other < pass.tiles; ++other) {
      if (other == tile) in_earlier_tiles = in_row;
      in_row += counts[other * DIGITS];
    }
  }

  // Slots past the end get the last digit. Being last in the tile too, they stay last.
  for (int digit = lane; digit < DIGITS; digit += 32) starts[warp][digit] = 0;
  __syncwarp();
  int ranked[ITEMS];  // (rank among the warp's elements of that digit) << 8 | digit
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int digit = own + i * 32 < count ? pass.digit(items[i]) : DIGITS - 1;
    const uint32 peers = lanes_sharing(digit);
    const int rank = starts[warp][digit] + __popc(peers & ((1u << lane) - 1));
    __syncwarp();
    if (peers >> lane == 1) starts[warp][digit] = rank + 1;
    __syncwarp();
    ranked[i] = rank * DIGITS + digit;
  }
  __syncthreads();

  Index in_tile = 0, unused;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) in_tile += starts[other][threadIdx.x];
  Index start = exclusive_scan(in_tile, unused);
  shifts[threadIdx.x] = exclusive_scan(in_row, unused) + in_earlier_tiles - start;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    const int in_warp = starts[other][threadIdx.x];
    starts[other][threadIdx.x] = start;
    start += in_warp;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int slot = starts[warp][ranked[i] & 255] + (ranked[i] >> 8);
    values[slot] = items[i];
    origins[slot] = indices[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int slot = threadIdx.x + i * DIGITS;
    if (slot >= count) break;
    const T value = values[slot];
    const int64 to = row_start + (shifts[pass.digit(value)] + slot);
    static_cast<T*>(pass.out)[to] = value;
    static_cast<OutIndex*>(pass.out_indices)[to] = origins[slot];
  }
}
