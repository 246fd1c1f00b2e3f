// Running sums along one axis of a strided operand. The order of the additions is fixed.

// If there are too few slices to fill the GPU, each is split among `parts` blocks. A first launch
// finds each part's total, a second one scans those, and in the third they start the parts off.
template <int KEPT> struct Launch {
  const void* in;
  void* out;
  void* totals;  // [slice][part]
  int64 parts;
  int64 span;  // the chunks of a part: a whole number of rounds
  Axes<KEPT, 2> kept;  // of the input and the output
  Axes<1, 2> scanned;
};

// In a round, a group scans SIZE * ITEMS chunks. Each of its warps takes a run of them, in ITEMS
// coalesced steps of LANES chunks.
template <class Terms, class Group> struct Round {
  using Total = typename Terms::Total;
  static constexpr int ITEMS = Group::ITEMS, WIDTH = Group::WIDTH, SLICES = Group::SLICES;
  static constexpr int SPACING = Group::SPACING, IN_WARP = SPACING < 32 ? 32 / SPACING : 1;
  static constexpr int LANES = Group::SIZE < IN_WARP ? Group::SIZE : IN_WARP;
  static constexpr int WARPS = Group::SIZE / LANES;

  Total values[ITEMS][WIDTH];

  __device__ static int lane() { return Group::member() % LANES; }
  __device__ static int warp() { return Group::member() / LANES; }
  __device__ static int chunk(int item) { return (warp() * ITEMS + item) * LANES + lane(); }

  // Turns the values into running sums that start from `carries`, and adds the round's totals to
  // `carries`. The whole block must call it.
  __device__ void scan(Total (&carries)[SLICES]) {
    Total in_warp[SLICES] = {};
    UNROLL(i, ITEMS) {
      UNROLL(j, WIDTH - SLICES) values[i][j + 1] = Terms::add(values[i][j], values[i][j + 1]);
      Total before[SLICES];
      UNROLL(j, SLICES) before[j] = scan_lanes(values[i][WIDTH - SLICES + j], in_warp[j]);
      UNROLL(j, WIDTH) values[i][j] = Terms::add(before[j % SLICES], values[i][j]);
    }
    Total before[SLICES];
    scan_warps(in_warp, carries, before);
    UNROLL(i, ITEMS) UNROLL(j, WIDTH) values[i][j] = Terms::add(before[j % SLICES], values[i][j]);
  }

 private:
  // Returns `carry` plus the earlier lanes' values, and adds all the lanes' values to `carry`.
  // Subtracting from an inclusive sum would lose digits, and turn an infinity into NaN.
  __device__ static Total scan_lanes(Total value, Total& carry) {
    Total before = carry;
    if constexpr (LANES > 1) {
#pragma unroll
      for (int gap = 1; gap < LANES; gap *= 2) {
        const Total earlier = __shfl_up_sync(WHOLE_WARP, +value, gap * SPACING);
        if (lane() >= gap) value = Terms::add(earlier, value);
      }
      const Total earlier = __shfl_up_sync(WHOLE_WARP, +value, SPACING);
      if (lane() > 0) before = Terms::add(before, earlier);
      value = __shfl_sync(WHOLE_WARP, +value, threadIdx.x % 32 + (LANES - 1 - lane()) * SPACING);
    }
    carry = Terms::add(carry, value);
    return before;
  }

  // Like `scan_lanes`, across the group's warps and for all of its slices.
  __device__ static void scan_warps(const Total* own, Total* carries, Total* before) {
    if constexpr (WARPS == 1) {
      UNROLL(j, SLICES) before[j] = carries[j], carries[j] = Terms::add(carries[j], own[j]);
    } else {
      __shared__ Total totals[SLICES][WARPS][Group::PER_BLOCK];
      __syncthreads();  // the last round's readers are done
      UNROLL(j, SLICES) if (lane() == 0) totals[j][warp()][Group::group()] = own[j];
      __syncthreads();
      UNROLL(j, SLICES) {
        Total through = 0, earlier = 0;
        UNROLL(other, WARPS) {
          if (other == warp()) earlier = through;
          through = Terms::add(through, totals[j][other][Group::group()]);
        }
        before[j] = Terms::add(carries[j], earlier);
        carries[j] = Terms::add(carries[j], through);
      }
    }
  }
};

// With TOTALS it writes each part's total instead of the running sums.
template <class T, class Out, class Index, class Group, bool TOTALS, int KEPT>
__global__ void __launch_bounds__(Group::THREADS) cumsum(const Launch<KEPT> launch) {
  wait_for_prior_grid();
  using Terms = Summation<T, Out>;
  using Total = typename Terms::Total;
  constexpr int ITEMS = Group::ITEMS, WIDTH = Group::WIDTH, SLICES = Group::SLICES;
  const uint32 parts = launch.parts, part = blockIdx.x % parts;
  const Index first = Index(blockIdx.x / parts) * Group::PER_BLOCK, slot = first + Group::group();
  const bool active = slot < launch.kept.size;
  const auto offsets = launch.kept.locate(active ? slot : first);
  const T* in = static_cast<const T*>(launch.in) + offsets.of[0];
  Out* out = static_cast<Out*>(launch.out) + offsets.of[1];
  const Index in_step = launch.scanned.strides[0][0], out_step = launch.scanned.strides[1][0];
  Total* totals = static_cast<Total*>(launch.totals) + int64(slot) * SLICES * parts + part;

  Total carries[SLICES] = {};
  UNROLL(j, SLICES) if (!TOTALS && active && part) carries[j] = totals[int64(j) * parts - 1];
  const Index end = min(launch.scanned.size, (part + 1) * launch.span);
  for (Index start = part * launch.span; start < end; start += Group::SIZE * ITEMS) {
    Round<Terms, Group> round;
    // Past the end a thread loads the last chunk again, so that no branch separates the loads.
    Chunk<T, WIDTH> items[ITEMS];
    UNROLL(i, ITEMS) {
      items[i] = read_chunk<WIDTH>(in + min(start + round.chunk(i), end - 1) * in_step);
    }
    UNROLL(i, ITEMS) UNROLL(j, WIDTH) {
      round.values[i][j] = start + round.chunk(i) < end ? Terms::term(items[i].at[j]) : Total(0);
    }
    if constexpr (TOTALS) {
      Total own[SLICES] = {};
      UNROLL(i, ITEMS) UNROLL(j, WIDTH) {
        own[j % SLICES] = Terms::add(own[j % SLICES], round.values[i][j]);
      }
      UNROLL(j, SLICES) carries[j] = Terms::add(carries[j], own[j]);
    } else {
      round.scan(carries);
      UNROLL(i, ITEMS) {
        Chunk<Out, WIDTH> sums;
        UNROLL(j, WIDTH) sums.at[j] = convert<Out>(round.values[i][j]);
        const Index at = start + round.chunk(i);
        if (active && at < end) write_chunk(out + at * out_step, sums);
      }
    }
  }

  if constexpr (TOTALS) {
    UNROLL(j, SLICES) {
      const Total total =
          Group::combine(carries[j], [](Total a, Total b) { return Terms::add(a, b); });
      if (active && Group::member() == 0) totals[int64(j) * parts] = total;
    }
  }
}
