// One kernel for all elementwise work on strided operands: out = Op(inputs...).

// ---- The table of operations. Each gets the launch's constant and the widened inputs.

struct copy {
  template <class T> __device__ static T apply(uint64, T x) { return x; }
};

template <class Bits> struct constant {
  __device__ static Bits apply(uint64 bits) { return Bits(bits); }
};

#define BINARY(name, expression) \
  struct name { \
    template <class T> __device__ static auto apply(uint64, T a, T b) { return expression; } \
  }
#define UNARY(name, expression) \
  struct name { template <class T> __device__ static T apply(uint64, T x) { return expression; } }

namespace arithmetic {
BINARY(add, a + b);
BINARY(subtract, a - b);
BINARY(multiply, a * b);
BINARY(divide, a / b);
BINARY(power, pow(a, b));
BINARY(differs, a != b);
UNARY(sqrt, ::sqrt(x));
UNARY(rsqrt, 1 / ::sqrt(x));
}  // namespace arithmetic

// A binary row whose argument at this position is the constant, a double.
template <class Op, int POSITION> struct with_scalar {
  template <class T> __device__ static T apply(uint64 bits, T x) {
    const T scalar = __longlong_as_double(bits);
    return POSITION == 0 ? Op::apply(0, scalar, x) : Op::apply(0, x, scalar);
  }
};

// pow takes longer than reading its operand. For small exponents these are as close, and quick.
template <> struct with_scalar<arithmetic::power, 1> {
  template <class T> __device__ static T apply(uint64 bits, T x) {
    const T exponent = __longlong_as_double(bits);
    const int whole = int(exponent);
    if (whole == exponent && -2 <= whole && whole <= 4) {
      const T base = whole < 0 ? 1 / x : x, square = base * base;
      return (whole & 1 ? base : 1) * (abs(whole) & 2 ? square : whole == 4 ? square * square : 1);
    }
    if constexpr (is_same<T, float>) {
      if (fabs(exponent) <= 4) {
        if (0x1p-30f < x && x < 0x1p30f) return moderate(x, exponent);
        if (x == 0 && exponent > 0) return 0;  // common after a ReLU
      }
    }
    return pow(x, exponent);
  }

  // With x = m * 2^k and m near 1, only exponent * k is large, and that product can be exact.
  __device__ static float moderate(float x, float exponent) {
    const int k = (__float_as_int(x) - __float_as_int(0.70710678f)) >> 23;
    const float m = __int_as_float(__float_as_int(x) - k * (1 << 23));
    const float high = __fmul_rn(exponent, k), low = fmaf(exponent, k, -high);
    const int shift = __float2int_rn(high);
    const float near_one = exp2f(high - shift + fmaf(exponent, log2f(m), low));
    return __int_as_float(__float_as_int(near_one) + shift * (1 << 23));
  }
};

// The last step of a softmax whose slices are too long for softmax.cu.
template <bool LOG> struct normalize {
  template <class T> __device__ static T apply(uint64, T x, T peak, T norm) {
    return LOG ? x - peak - norm : exp(x - peak) * norm;
  }
};

// Likewise for its gradient. The total is that of dy, or without LOG of dy * y.
template <bool LOG> struct denormalize {
  template <class T> __device__ static T apply(uint64, T dy, T y, T total) {
    return LOG ? dy - exp(y) * total : y * (dy - total);
  }
};

// Batch normalization. The constant is eps, a double. A bias may follow the scale, or replace it.
template <bool SCALED> struct standardize {
  template <class T> __device__ static T apply(uint64 bits, T x, T mean, T var, T a = 0, T b = 0) {
    const T factor = rsqrt(var + T(__longlong_as_double(bits)));
    return SCALED ? (x - mean) * (factor * a) + b : (x - mean) * factor + a;
  }
};

template <class Activation> struct gradient_of {
  template <class T> __device__ static T apply(uint64, T dy, T x) {
    return Activation::backward(dy, x);
  }
};

// An epilogue: the terms are a result, its bias and its residual.
template <class Activation, class Real> struct sum_then {
  template <class... T> __device__ static Real apply(uint64, T... terms) {
    return Activation::apply((Real(0) + ... + Real(terms)));
  }
};

// A gradient's epilogue. The constant is beta, a double.
struct accumulate {
  template <class T, class... Terms> __device__ static T apply(uint64 bits, T old, Terms... terms) {
    return ((T(__longlong_as_double(bits)) * old) + ... + terms);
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
  if (WIDTH == 1 || (In::access == VECTOR && count >= WIDTH)) return read_chunk<WIDTH>(first);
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

// WIDTH is above 1 only for an output whose rows are contiguous and aligned.
template <class T, int WIDTH, class Index>
__device__ void store(T* first, Chunk<T, WIDTH> chunk, Index count) {
  if (WIDTH == 1 || count >= WIDTH) return write_chunk(first, chunk);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    if (i < count) first[i] = chunk.at[i];
  }
}

template <int... POSITIONS> struct Inputs {};

// A thread takes ITEMS chunks, a block apart. It reads them all before it writes any, and past the
// end it reads its first one again, so that no branch lies between the reads.
template <class Op, class Index, int RANK, int WIDTH, int ITEMS, class T, class... In,
          int... POSITIONS>
__device__ void process(const Launch<RANK, 1 + sizeof...(In)>& launch, Inputs<POSITIONS...>) {
  const Index size = Index(launch.axes.size);
  const Index first = Index(blockIdx.x) * (THREADS * ITEMS) + Index(threadIdx.x);
  if (first >= size) return;

  Chunk<T, WIDTH> results[ITEMS];
  Index places[ITEMS], counts[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const Index position = first + i * THREADS < size ? first + i * THREADS : first;
    const auto offsets = launch.axes.locate(position);
    places[i] = offsets.of[0];
    counts[i] = Index(launch.length) - offsets.innermost * WIDTH;
    results[i] = compute<Op, T, WIDTH>(
        launch.constant, load<In, WIDTH>(launch.data[POSITIONS], offsets.of[POSITIONS],
                                         Index(launch.steps[POSITIONS]), counts[i])...);
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (first + i * THREADS >= size) break;
    store(static_cast<T*>(launch.data[0]) + places[i], results[i], counts[i]);
  }
}

// `Positions` is Inputs<1, ..., sizeof...(In)>.
template <class Op, class Index, int RANK, int WIDTH, int ITEMS, class Positions, class T,
          class... In>
__global__ void elementwise(const Launch<RANK, 1 + sizeof...(In)> launch) {
  process<Op, Index, RANK, WIDTH, ITEMS, T, In...>(launch, Positions{});
}
