// The activations and their gradients, for widened values.

#define ACTIVATION(name, value, gradient) \
  struct name { \
    template <class T> __device__ static T apply(T x) { return value; } \
    template <class T> __device__ static T backward(T dy, T x) { return gradient; } \
  }

template <class T> __device__ T logistic_slope(T x) {
  const T tail = exp(-fabs(x));
  return tail / ((1 + tail) * (1 + tail));
}

// The sigmoid plus x times its slope, from one exponential.
template <class T> __device__ T silu_slope(T x) {
  const T tail = exp(-fabs(x)), high = 1 / (1 + tail), low = tail * high;
  return (x < 0 ? low : high) + x * low * high;
}

// The standard normal distribution, and its density.
__device__ double normal_below(double x) { return 0.5 * erfc(x * -0.70710678118654752440); }

// erfc takes longer than reading half data does. The polynomial is a least-squares fit at Chebyshev
// nodes, which keeps even the tail within about a millionth of its value.
__device__ float normal_below(float x) {
  constexpr float FIT[] = {-0.13934563f,  0.41194218f, -0.09786977f, -0.7099327f, 0.50091004f,
                           -0.034732305f, 0.6368998f,  1.4355828f,   -3.0034547f};
  const float t = __fdividef(1, 1 + 0.3125f * fabs(x));
  float exponent = FIT[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) exponent = exponent * t + FIT[i];
  const float tail = t * exp2f(fmaf(-0.72134752f * x, x, exponent));
  return x < 0 ? tail : 1 - tail;
}

template <class T> __device__ T normal_at(T x) {
  return T(0.39894228040143267794) * exp(T(-0.5) * x * x);
}

// The comparisons are written so that NaN stays NaN, and gets the slope that PyTorch gives it.
namespace activation {
ACTIVATION(none, x, dy);
ACTIVATION(relu, x < 0 ? T(0) : x, x <= 0 ? T(0) : dy);
ACTIVATION(relu6, x < 0 ? T(0) : x > 6 ? T(6) : x, x <= 0 || x >= 6 ? T(0) : dy);
ACTIVATION(leaky_relu, x < 0 ? T(0.01) * x : x, x > 0 ? dy : T(0.01) * dy);
ACTIVATION(sigmoid, 1 / (1 + exp(-x)), dy * logistic_slope(x));
ACTIVATION(tanh, ::tanh(x), dy * (4 * logistic_slope(2 * x)));
ACTIVATION(silu, x / (1 + exp(-x)), dy * silu_slope(x));
ACTIVATION(gelu, x * normal_below(x), dy * (normal_below(x) + x * normal_at(x)));
}  // namespace activation
