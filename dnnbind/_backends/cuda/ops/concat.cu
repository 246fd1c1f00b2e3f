// A batched copy: one launch moves many inputs to their places in a concatenation. The table of
// inputs is in the kernel's parameter, so it needs no upload and a graph captures it by value.
//
// All inputs share one index space, innermost first: axis 0 is contiguous in every input and in the
// output, and RANK strided axes follow. Only the size of the joined axis differs between inputs.
// A block copies one tile of one input, so an input gets blocks in proportion to its size.

constexpr int ITEMS = 4;  // vectors in flight per thread

// Sizes and strides count elements. An input that this kernel skips has no blocks.
template <int RANK> struct Input {
  int64 start;        // along the joined axis of the output
  int64 first_block;  // counted over all the launches of the concatenation
  int64 strides[RANK];
};

template <int RANK, int CAPACITY> struct Launch {
  char* out;
  const char* in[CAPACITY];
  int64 itemsize;
  int64 joined, joined_stride;  // the joined axis, and the output's stride per unit of `start`
  int64 shape[1 + RANK];        // of an input of length 1
  int64 out_strides[RANK];
  Input<RANK> inputs[CAPACITY + 1];  // an input ends where the next entry starts
};

// A block's share of one input. Axis 0, the strides and the range count bytes.
template <int RANK> struct Tile {
  const char* in;
  char* out;
  uint32 shape[1 + RANK];
  int64 in_strides[RANK], out_strides[RANK];
  uint32 begin, end;
};

// Past the end a thread loads its first vector again, so that no branch separates the loads.
template <class Vector, int RANK> __device__ void copy_tile(const Tile<RANK>& tile) {
  constexpr uint32 BYTES = sizeof(Vector), STEP = THREADS * BYTES;
#pragma unroll 1
  for (uint32 first = tile.begin + threadIdx.x * BYTES; first < tile.end; first += ITEMS * STEP) {
    Vector items[ITEMS];
    char* targets[ITEMS];
    UNROLL(i, ITEMS) {
      const uint32 byte = first + i * STEP < tile.end ? first + i * STEP : first;
      const char* source = tile.in + byte % tile.shape[0];
      targets[i] = tile.out + byte % tile.shape[0];
      uint32 position = byte / tile.shape[0];
      UNROLL(axis, RANK) {
        const uint32 at = axis == RANK - 1 ? position : position % tile.shape[1 + axis];
        position /= tile.shape[1 + axis];
        source += at * tile.in_strides[axis];
        targets[i] += at * tile.out_strides[axis];
      }
      items[i] = *reinterpret_cast<const Vector*>(source);
    }
    UNROLL(i, ITEMS) {
      if (first + i * STEP < tile.end) *reinterpret_cast<Vector*>(targets[i]) = items[i];
    }
  }
}

template <int RANK, int CAPACITY, uint32 TILE_BYTES>
__global__ void __launch_bounds__(THREADS) concat(const Launch<RANK, CAPACITY> launch) {
  wait_for_prior_grid();
  static_assert(sizeof(launch) <= 4096, "the limit for a kernel's parameters");
  // Binary search for the last input that starts at or before this block.
  const int64 block = launch.inputs[0].first_block + blockIdx.x;
  int slot = 0;
#pragma unroll
  for (int count = CAPACITY; count > 1; count -= count / 2) {
    if (launch.inputs[slot + count / 2].first_block <= block) slot += count / 2;
  }
  const int64 start = launch.inputs[slot].start, length = launch.inputs[slot + 1].start - start;

  Tile<RANK> tile;
  tile.in = launch.in[slot];
  tile.out = launch.out + start * launch.joined_stride * launch.itemsize;
  uint32 bytes = 1;
  UNROLL(axis, 1 + RANK) {
    tile.shape[axis] = launch.shape[axis] * (axis == launch.joined ? length : 1);
    if (axis == 0) tile.shape[axis] *= launch.itemsize;
    bytes *= tile.shape[axis];
  }
  tile.begin = (block - launch.inputs[slot].first_block) * TILE_BYTES;
  tile.end = min(tile.begin + TILE_BYTES, bytes);

  // The vector width is chosen here, per input, so that other lengths need no other kernel.
  uint64 offsets = uint64(tile.in) | uint64(tile.out) | tile.shape[0];
  UNROLL(axis, RANK) {
    tile.in_strides[axis] = launch.inputs[slot].strides[axis] * launch.itemsize;
    tile.out_strides[axis] = launch.out_strides[axis] * launch.itemsize;
    if (tile.shape[1 + axis] > 1) offsets |= tile.in_strides[axis] | tile.out_strides[axis];
  }
  if (offsets % 16 == 0) copy_tile<Chunk<uint32, 4>>(tile);
  else if (offsets % 8 == 0) copy_tile<uint64>(tile);
  else if (offsets % 4 == 0) copy_tile<uint32>(tile);
  else if (offsets % 2 == 0) copy_tile<uint16>(tile);
  else copy_tile<uint8>(tile);
}
