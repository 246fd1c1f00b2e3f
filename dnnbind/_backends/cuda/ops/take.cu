// A gather along an axis. Indices are clamped, so no index can read out of bounds.

template <int RANK> struct Launch {
  const void* in;
  const void* indices;
  void* out;
  int64 length, stride;  // of the axis in the input
  int64 wraps;
  Axes<RANK, 3> axes;  // of the output, the input and the indices
};

template <class T, class Pick, class Index, int RANK, int WIDTH>
__global__ void take(const Launch<RANK> launch) {
  if (global_thread() >= launch.axes.size) return;
  const auto offsets = launch.axes.locate(Index(global_thread()));
  int64 pick = convert<int64>(static_cast<const Pick*>(launch.indices)[offsets.of[2]]);
  if (launch.wraps && pick < 0) pick += launch.length;
  pick = max(0ll, min(pick, launch.length - 1));
  const T* entry = static_cast<const T*>(launch.in) + offsets.of[1] + pick * launch.stride;
  write_chunk(static_cast<T*>(launch.out) + offsets.of[0], read_chunk<WIDTH>(entry));
}
