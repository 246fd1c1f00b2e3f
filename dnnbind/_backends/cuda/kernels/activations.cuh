// The activations, for widened values.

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
