// One kernel for all elementwise work on strided operands: out = Op(inputs...).

// ---- The table of operations. Each gets the launch's constant and the widened inputs.

struct copy {
  template <class T> __device__ static T apply(uint64, T x) { return x; }
};

template <class Bits> struct constant {
  __device__ static Bits apply(uint64 bits) { return Bits(bits); }
};

#define BINARY(name, expression) \
  struct name { template <class T> __device__ static auto apply(uint64, T a, T b) { return expression; } }
#define UNARY(name, expression) \
  struct name { template <class T> __device__ static T apply(uint64, T x) { return expression; } }

namespace arithmetic {
BINARY(add, a + b);
BINARY(subtract, a - b);
BINARY(multiply, a * b);
BINARY(divide, a / b);
BINARY(power, pow(a, b));
BINARY(differs, a != b);
UNARY(square, x * x);
UNARY(cube, x * x * x);
UNARY(sqrt, ::sqrt(x));
UNARY(rsqrt, 1 / ::sqrt(x));
UNARY(inverse, 1 / x);
UNARY(inverse_square, (1 / x) * (1 / x));
}  // namespace arithmetic

// A binary row whose argument at this position is the constant, a double.
template <class Op, int POSITION> struct with_scalar {
  template <class T> __device__ static T apply(uint64 bits, T x) {
    const T scalar = __longlong_as_double(bits);
    return POSITION == 0 ? Op::apply(0, scalar, x) : Op::apply(0, x, scalar);
  }
};

// The last step of a softmax whose slices are too long for softmax.cu.
template <bool LOG> struct normalize {
  template <class T> __device__ static T apply(uint64, T x, T peak, T total) {
    return LOG ? x - peak - log(total) : exp(x - peak) / total;
  }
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

// An epilogue: the terms are a result, its bias and its residual.
template <class Activation, class Real> struct sum_then {
  template <class... T> __device__ static Real apply(uint64, T... terms) {
    return Activation::apply((Real(0) + ... + Real(terms)));
  }
};

// ---- The loop.

// How a thread's consecutive elements of an operand lie in memory.
enum Access { VECTOR, REPEATED, STRIDED };

template <class T, Access ACCESS> struct Operand {
  using Element = T;
  static constexpr Access access = ACCESS;
};

// Operand 0 is the output. The axes count chunks.
template <int RANK, int OPERANDS> struct Launch {
  void* data[OPERANDS];
  uint64 constant;
  int64 length;  // of a row, in elements
  int64 steps[OPERANDS];  // between a row's elements
  Axes<RANK, OPERANDS> axes;
};

// Reads `count` elements, `step` apart. Only the last chunk of a row has fewer than WIDTH.
template <class In, int WIDTH, class Index, class T = typename In::Element>
__device__ Chunk<T, WIDTH> load(const void* data, Index offset, Index step, Index count) {
  const T* first = static_cast<const T*>(data) + offset;
  if (In::access == VECTOR && count >= WIDTH) return read_chunk<WIDTH>(first);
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
  if (global_thread() >= launch.axes.size) return;
  const Index position = Index(global_thread());
  const auto offsets = launch.axes.locate(position);
  const Index in_row = RANK == 1 ? position : position % Index(launch.axes.shape[0]);
  const Index count = Index(launch.length) - in_row * WIDTH;

  const Chunk<T, WIDTH> result = compute<Op, T, WIDTH>(
      launch.constant, load<In, WIDTH>(launch.data[POSITIONS], offsets.of[POSITIONS],
                                       Index(launch.steps[POSITIONS]), count)...);
  // WIDTH is above 1 only for an output whose rows are contiguous and aligned.
  T* out = static_cast<T*>(launch.data[0]) + offsets.of[0];
  if (count >= WIDTH) {
    write_chunk(out, result);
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
