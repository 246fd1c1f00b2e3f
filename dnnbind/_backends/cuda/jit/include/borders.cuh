// What a filter reads beyond an array's edges.

enum Border { CONSTANT, REPLICATE, REFLECT, REFLECT101, WRAP };  // as in BORDERS

// Maps a position outside an axis to the one that the border reads for it.
template <class Index> __device__ __noinline__ Index map_border(Index at, Index size, int border) {
  if (border == REPLICATE || size == 1) return min(max(at, Index(0)), size - 1);
  const Index period = border == WRAP ? size : 2 * size - (border == REFLECT101 ? 2 : 0);
  at %= period;
  if (at < 0) at += period;
  return at < size ? at : period - at - (border == REFLECT);
}
