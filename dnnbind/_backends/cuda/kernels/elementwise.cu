// One kernel for all elementwise work on strided operands: out = Op(inputs...).
// It is compiled after numeric.cuh, for a rank and types, never for sizes.

// ---- The table of operations. Each gets the launch's constant and the widened inputs.

struct copy {
  template <class T> __device__ static T apply(uint64, T x) { return x; }
};

template <class Bits> struct constant {
  __device__ static Bits apply(uint64 bits) { return Bits(bits); }
};

#define ACTIVATION(name, expression) \
  struct name { template <class T> __device__ static T apply(T x) { return expression; } }

// The comparisons are written so that NaN stays NaN.
namespace activation {
ACTIVATION(none, x);
ACTIVATION(relu, x < 0 ? T(0) : x);
ACTIVATION(relu6, x < 0 ? T(0) : x > 6 ? T(6) : x);
ACTIVATION(leaky_relu, x < 0 ? T(0.01) * x : x);
ACTIVATION(sigmoid, 1 / (1 + exp(-x)));
ACTIVATION(tanh, ::tanh(x));
ACTIVATION(silu, x / (1 + exp(-x)));
ACTIVATION(gelu, T(0.5) * x * erfc(x * T(-0.70710678118654752440)));
}  // namespace activation

// A convolution's epilogue: the terms are its result, its bias and its residual.
template <class Activation, class Compute> struct sum_then {
  template <class... T> __device__ static Compute apply(uint64, T... terms) {
    return Activation::apply((Compute(0) + ... + Compute(terms)));
  }
};

// ---- The loop.

// How a thread's consecutive elements of an operand lie in memory.
enum Access { VECTOR, REPEATED, STRIDED };

template <class T, Access ACCESS> struct Operand {
  using Element = T;
  static constexpr Access access = ACCESS;
};

template <class T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Chunk { T at[WIDTH]; };

// Axis 0 is the innermost. Operand 0 is the output.
template <int RANK, int OPERANDS> struct Launch {
  void* data[OPERANDS];
  uint64 constant;
  int64 chunks;
  int64 shape[RANK];
  int64 strides[OPERANDS][RANK];
};

// Reads `count` elements, `step` apart. Only the last chunk of a row has fewer than WIDTH.
template <class In, int WIDTH, class Index, class T = typename In::Element>
__device__ Chunk<T, WIDTH> load(const void* data, Index offset, Index step, Index count) {
  const T* first = static_cast<const T*>(data) + offset;
  if (In::access == VECTOR && count >= WIDTH) {
    return *reinterpret_cast<const Chunk<T, WIDTH>*>(first);
  }
  Chunk<T, WIDTH> chunk;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    chunk.at[i] = first[In::access != REPEATED && i < count ? i * step : 0];
  }
  return chunk;
}

template <class Op, class T, int WIDTH, class... Chunks>
__device__ Chunk<T, WIDTH> compute(uint64 constant, Chunks... inputs) {
  Chunk<T, WIDTH> result;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    result.at[i] = convert<T>(Op::apply(constant, widen(inputs.at[i])...));
  }
  return result;
}

template <int... POSITIONS> struct Inputs {};

template <class Op, class Index, int RANK, int WIDTH, class T, class... In, int... POSITIONS>
__device__ void process(const Launch<RANK, 1 + sizeof...(In)>& launch, Inputs<POSITIONS...>) {
  constexpr int OPERANDS = 1 + sizeof...(In);
  const int64 thread = int64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (thread >= launch.chunks) return;

  Index offsets[OPERANDS] = {};
  Index rest = Index(thread), count = 0;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    const Index length = Index(launch.shape[axis]);
    const Index size = axis == 0 ? (length - 1) / WIDTH + 1 : length;
    Index at = axis == RANK - 1 ? rest : rest % size;
    rest /= size;
    if (axis == 0) {
      at *= WIDTH;
      count = length - at;
    }
#pragma unroll
    for (int k = 0; k < OPERANDS; ++k) offsets[k] += at * Index(launch.strides[k][axis]);
  }

  const Chunk<T, WIDTH> result = compute<Op, T, WIDTH>(
      launch.constant, load<In, WIDTH>(launch.data[POSITIONS], offsets[POSITIONS],
                                       Index(launch.strides[POSITIONS][0]), count)...);
  // WIDTH is above 1 only for an output whose rows are contiguous and aligned.
  T* out = static_cast<T*>(launch.data[0]) + offsets[0];
  if (count >= WIDTH) {
    *reinterpret_cast<Chunk<T, WIDTH>*>(out) = result;
    return;
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    if (i < count) out[i] = result.at[i];
  }
}

// `Positions` is Inputs<1, ..., sizeof...(In)>.
template <class Op, class Index, int RANK, int WIDTH, class Positions, class T, class... In>
__global__ void elementwise(const Launch<RANK, 1 + sizeof...(In)> launch) {
  process<Op, Index, RANK, WIDTH, T, In...>(launch, Positions{});
}
