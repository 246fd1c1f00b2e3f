// A dense layer with any activation, on Hopper's tensor cores. cuBLASLt fuses only two activations,
// and cuDNN's fused engines leave the tensor cores idle while they compute one.
//
// A block is persistent. One thread feeds a ring of stages through the TMA. Two warpgroups take
// alternate tiles, so that one's epilogue runs under the other's products.

constexpr int WARPGROUP = 128, CONSUMERS = 2;
// A tile has COLUMNS results in a row, and SLAB rows for each wgmma. A stage is DEPTH deep, which
// makes a row of it the 128 bytes that the swizzle spans.
constexpr int COLUMNS = 128, SLAB = 64, DEPTH = 64, ROW_BYTES = 128;
// Tiles go down so many rows of tiles before they go across, so that both inputs stay in L2.
constexpr int BAND = 8;
// A warp's sums go through shared memory a *piece* at a time, so that a thread gets a vector.
constexpr int PIECE_ROWS = 16, PIECE_COLUMNS = 64, PIECES_ACROSS = COLUMNS / PIECE_COLUMNS;
constexpr int VECTOR_WIDTH = 8, PIECE_BYTES = PIECE_ROWS * PIECE_COLUMNS * sizeof(float);

struct alignas(64) TensorMap { uint64 opaque[16]; };

struct Launch {
  const void *x, *w, *bias, *residual;
  void* result;
  TensorMap x_map, w_map;
  int64 rows, columns, steps;  // the last counts stages along the depth
  int64 row_tiles, column_tiles;
  int64 residual_stride, result_stride;
  int64 unused;
};

// ---- PTX. Shared memory is addressed by its 32-bit offsets.

__device__ void barrier_init(uint32 barrier, uint32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ void barrier_arrive(uint32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ void barrier_expect(uint32 barrier, uint32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits until the phase of that parity is complete.
__device__ void barrier_wait(uint32 barrier, uint32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

__device__ void load_box(uint32 target, const TensorMap& map, int row, int column, uint32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// wgmma's descriptor of rows that are swizzled by 128 bytes, in groups of 8 rows.
__device__ uint64 descriptor(uint32 address) {
  return uint64(address >> 4 & 0x3fff) | 1ull << 16 | uint64(8 * ROW_BYTES >> 4) << 32 | 1ull << 62;
}

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define WGMMA(TYPE)                                                                       \
  asm volatile(                                                                           \
      "{ .reg .pred adds; setp.ne.b32 adds, %66, 0;\n"                                    \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE                        \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"           \
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"  \
      " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"  \
      " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}," \
      " %64, %65, adds, 1, 1, 0, 0; }"                                                    \
      : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) : "l"(a), "l"(b), "r"(adds))

// d = a * b.T + (adds ? d : 0), for a slab and a depth of 16. Of each 8 columns a thread gets two,
// in two rows that are 8 apart.
template <class T> __device__ void multiply(float (&d)[COLUMNS / 2], uint64 a, uint64 b, int adds) {
  if constexpr (is_same<T, float16>) WGMMA("f16");
  else WGMMA("bf16");
}

__device__ void store_pair(float* shared, float first, float second) {
  const uint32 address = uint32(__cvta_generic_to_shared(shared));
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second)
               : "memory");
}

// ---- The kernel.

// A position in the ring of stages.
template <int STAGES> struct Ring {
  uint32 stage = 0, parity = 0;

  __device__ void advance(uint32 steps) {
    parity ^= (stage + steps) / STAGES & 1;
    stage = (stage + steps) % STAGES;
  }
};

struct Corner { int row, column; };

template <int ROWS> __device__ Corner corner_of(const Launch& launch, int tile) {
  const int per_band = BAND * int(launch.column_tiles), top = tile / per_band * BAND;
  const int height = min(BAND, int(launch.row_tiles) - top), within = tile % per_band;
  return {(top + within % height) * ROWS, within / height * COLUMNS};
}

// Returns 4 adjacent sums of a piece. The swizzle keeps its writers and its readers free of bank
// conflicts.
__device__ float* quad_at(float* piece, int row, int quad) {
  return piece + row * PIECE_COLUMNS + 4 * (quad ^ quad / 8 ^ row % 4 * 2);
}

// Applies the epilogue to a piece whose first result is at `corner`, and stores it.
template <class T, bool RESIDUAL, class Activation, class Bias>
__device__ void finish(const Launch& launch, float* piece, Chunk<Bias, VECTOR_WIDTH> bias,
                       Corner corner) {
  constexpr int LANES = PIECE_COLUMNS / VECTOR_WIDTH, PASSES = PIECE_ROWS * LANES / 32;
  const int vector = threadIdx.x % LANES, top = threadIdx.x % 32 / LANES;
  const int column = corner.column + vector * VECTOR_WIDTH;
  const int rows = column < launch.columns ? int(launch.rows) - corner.row : 0;
  Chunk<T, VECTOR_WIDTH> residuals[PASSES] = {};
  Chunk<float, 4> sums[PASSES][2];
  UNROLL(pass, PASSES) {
    const int row = top + pass * 32 / LANES;
    const T* line =
        static_cast<const T*>(launch.residual) + (corner.row + row) * launch.residual_stride;
    if (RESIDUAL && row < rows) residuals[pass] = read_chunk<VECTOR_WIDTH>(line + column);
    UNROLL(half, 2) sums[pass][half] = read_chunk<4>(quad_at(piece, row, 2 * vector + half));
  }
  UNROLL(pass, PASSES) {
    const auto result = [&](int j) {
      float sum = sums[pass][j / 4].at[j % 4] + widen(bias.at[j]);
      if (RESIDUAL) sum += widen(residuals[pass].at[j]);
      return Activation::apply(nullptr, sum);
    };
    uint32 pairs[VECTOR_WIDTH / 2];
    UNROLL(j, VECTOR_WIDTH / 2) pairs[j] = pack<T>(result(2 * j), result(2 * j + 1));
    const int row = top + pass * 32 / LANES;
    T* line = static_cast<T*>(launch.result) + (corner.row + row) * launch.result_stride;
    // A predicate instead of a branch, which would keep the passes from overlapping.
    asm volatile("{ .reg .pred inside; setp.lt.s32 inside, %5, %6;\n"
                 "@inside st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(line + column),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(row), "r"(rows));
  }
}

// The dynamic shared memory holds the stages, from a multiple of 1,024 bytes on, then a piece
// for each warp.
template <class T, class Bias, bool BIAS, bool RESIDUAL, class Activation, int SLABS, int STAGES>
__global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    linear(const __grid_constant__ Launch launch) {
  constexpr int ROWS = SLABS * SLAB, X_BYTES = ROWS * ROW_BYTES;
  constexpr int STAGE_BYTES = X_BYTES + COLUMNS * ROW_BYTES;
  extern __shared__ char memory[];
  __shared__ uint64 barriers[2][STAGES];
  const uint32 base = uint32(__cvta_generic_to_shared(memory)), stages = (base + 1023) & ~1023u;
  const uint32 full = uint32(__cvta_generic_to_shared(barriers)), empty = full + 8 * STAGES;
  const int tiles = int(launch.row_tiles * launch.column_tiles), steps = int(launch.steps);
  // The shuffle tells the compiler that the value is the same throughout a warp.
  const int role = __shfl_sync(WHOLE_WARP, int(threadIdx.x) / WARPGROUP, 0);

  if (threadIdx.x == 0) {
    UNROLL(i, STAGES) barrier_init(full + 8 * i, 1), barrier_init(empty + 8 * i, WARPGROUP / 32);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  wait_for_prior_grid();

  Ring<STAGES> ring;
  if (role == CONSUMERS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x % WARPGROUP != 0) return;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const Corner corner = corner_of<ROWS>(launch, tile);
      for (int step = 0; step < steps; ++step, ring.advance(1)) {
        const uint32 stage = stages + ring.stage * STAGE_BYTES, filled = full + 8 * ring.stage;
        barrier_wait(empty + 8 * ring.stage, ring.parity ^ 1);
        barrier_expect(filled, STAGE_BYTES);
        load_box(stage, launch.x_map, corner.row, step * DEPTH, filled);
        load_box(stage + X_BYTES, launch.w_map, corner.column, step * DEPTH, filled);
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    char* pieces = memory + (stages - base) + STAGES * STAGE_BYTES;
    float* piece = reinterpret_cast<float*>(pieces + warp * PIECE_BYTES);
    ring.advance(role * steps);
    for (int tile = blockIdx.x + role * gridDim.x; tile < tiles; tile += CONSUMERS * gridDim.x) {
      const Corner corner = corner_of<ROWS>(launch, tile);
      Chunk<Bias, VECTOR_WIDTH> biases[PIECES_ACROSS] = {};
      if (BIAS) UNROLL(i, PIECES_ACROSS) {
        const int column = corner.column + i * PIECE_COLUMNS + lane * VECTOR_WIDTH % PIECE_COLUMNS;
        const int inside = min(column, int(launch.columns) - VECTOR_WIDTH);
        biases[i] = read_chunk<VECTOR_WIDTH>(static_cast<const Bias*>(launch.bias) + inside);
      }

      // The warpgroups take turns. Otherwise one could get two phases ahead of a barrier, which
      // has the same parity.
      if (tile >= gridDim.x) {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + role), "n"(CONSUMERS * WARPGROUP) : "memory");
      }
      float sums[SLABS][COLUMNS / 2];
      uint32 previous = 0;
      for (int step = 0; step < steps; ++step, ring.advance(1)) {
        const uint32 stage = stages + ring.stage * STAGE_BYTES;
        barrier_wait(full + 8 * ring.stage, ring.parity);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL(k, DEPTH / 16) UNROLL(slab, SLABS) {
          const uint64 x = descriptor(stage) + ((slab * SLAB * ROW_BYTES + 32 * k) >> 4);
          multiply<T>(sums[slab], x, descriptor(stage + X_BYTES) + (32 * k >> 4), k || step);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (step && lane == 0) barrier_arrive(empty + 8 * previous);
        previous = ring.stage;
      }
      if (tile + gridDim.x < tiles) {
        asm volatile("bar.arrive %0, %1;" ::"r"(2 - role), "n"(CONSUMERS * WARPGROUP) : "memory");
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      if (lane == 0) barrier_arrive(empty + 8 * previous);
      ring.advance(steps);  // past the other warpgroup's tile

      // The sums must not be read before that wait.
      UNROLL(slab, SLABS) UNROLL(i, COLUMNS / 2) asm volatile("" : "+f"(sums[slab][i])::"memory");
      // Unrolled, the activations would overflow the instruction cache.
#pragma unroll 1
      for (int number = 0; number < SLABS * PIECES_ACROSS; ++number) {
        const int slab = number / PIECES_ACROSS, across = number % PIECES_ACROSS;
        __syncwarp();
        UNROLL(own, SLABS * PIECES_ACROSS) if (own == number) {
          const float* held = sums[own / PIECES_ACROSS] + own % PIECES_ACROSS * PIECE_COLUMNS / 2;
          UNROLL(eight, PIECE_COLUMNS / 8) UNROLL(half, 2) {
            float* quad = quad_at(piece, lane / 4 + 8 * half, 2 * eight + lane % 4 / 2);
            store_pair(quad + lane % 2 * 2, held[4 * eight + 2 * half],
                       held[4 * eight + 2 * half + 1]);
          }
        }
        __syncwarp();
        const Corner start = {corner.row + slab * SLAB + warp % 4 * PIECE_ROWS,
                              corner.column + across * PIECE_COLUMNS};
        finish<T, RESIDUAL, Activation>(launch, piece, across ? biases[1] : biases[0], start);
      }
    }
  }
}
