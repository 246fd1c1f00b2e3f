// The two halves of `nonzero`. In both, a warp takes a tile of 32 words of 32 bits, one per lane.

constexpr int TILE = 1024;

template <int RANK> struct Marking {
  const void* in;
  uint32* bits;
  int64* counts;  // of each tile alone
  Axes<RANK, 1> axes;  // in row-major order
};

template <class T, class Index, int RANK> __global__ void mark_nonzero(const Marking<RANK> launch) {
  wait_for_prior_grid();
  constexpr int ITEMS = sizeof(T) <= 2 ? 16 : 8;
  const int64 tile = global_thread() / 32;
  if (tile * TILE >= launch.axes.size) return;
  const int lane = threadIdx.x % 32;
  const Index size = launch.axes.size;
  uint32 own = 0;
  int count = 0;
  for (int first = 0; first < 32; first += ITEMS) {
    const Index start = Index(tile) * TILE + first * 32 + lane;
    T items[ITEMS];
    UNROLL(i, ITEMS) {
      const Index offset = launch.axes.locate(min(start + i * 32, size - 1)).of[0];
      items[i] = static_cast<const T*>(launch.in)[offset];
    }
    UNROLL(i, ITEMS) {
      const uint32 word = __ballot_sync(WHOLE_WARP, start + i * 32 < size && widen(items[i]) != 0);
      if (lane == first + i) own = word;
      count += __popc(word);
    }
  }
  launch.bits[global_thread()] = own;
  if (lane == 0) launch.counts[tile] = count;
}

template <int RANK> struct Listing {
  const uint32* bits;
  const int64* counts;  // up to the end of each tile
  int64* out;  // [axis][room]
  int64 tiles, room;
  Count shape[RANK];
};

template <class Index, int RANK> __global__ void list_nonzero(const Listing<RANK> launch) {
  wait_for_prior_grid();
  const int64 tile = global_thread() / 32;
  if (tile >= launch.tiles) return;
  const int lane = threadIdx.x % 32;
  const uint32 own = launch.bits[global_thread()];
  int64 listed = tile ? launch.counts[tile - 1] : 0;
  for (uint32 left = __ballot_sync(WHOLE_WARP, own != 0); left; left &= left - 1) {
    const int holder = __ffs(left) - 1;
    const uint32 word = __shfl_sync(WHOLE_WARP, own, holder);
    if (word >> lane & 1) {
      int64* column = launch.out + listed + __popc(word & ((1u << lane) - 1));
      Index position = Index(tile) * TILE + holder * 32 + lane;
#pragma unroll
      for (int axis = RANK - 1; axis > 0; --axis) {
        column[axis * launch.room] = launch.shape[axis].take(position);
      }
      column[0] = position;
    }
    listed += __popc(word);
  }
}
