// Device functions that the elementwise table calls, besides CUDA's own.

// A call's scalar arrives as a double, or as a 64-bit integer.
template <class T> __device__ T scalar(uint64 bits) {
  if constexpr (is_float<T>) {
    return T(__longlong_as_double(bits));
  } else {
    return T(bits);
  }
}

// The value in a type whose overflow is defined: integers wrap round.
template <class T> __device__ auto wrapping(T x) {
  if constexpr (is_float<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return uint64(x);
  } else {
    return uint32(x);
  }
}

// With x = m * 2^k and m near 1, only exponent * k is large, and that product can be exact.
__device__ float moderate_power(float x, float exponent) {
  const int k = (__float_as_int(x) - __float_as_int(0.70710678f)) >> 23;
  const float m = __int_as_float(__float_as_int(x) - k * (1 << 23));
  const float high = __fmul_rn(exponent, k), low = fmaf(exponent, k, -high);
  const int shift = __float2int_rn(high);
  const float near_one = exp2f(high - shift + fmaf(exponent, log2f(m), low));
  return __int_as_float(__float_as_int(near_one) + shift * (1 << 23));
}

// pow is compute-bound. For small exponents these fast paths are as accurate.
template <class T> __device__ T uniform_power(T x, T exponent) {
  const int whole = int(exponent);
  if (whole == exponent && -2 <= whole && whole <= 4) {
    const T base = whole < 0 ? 1 / x : x, square = base * base;
    return (whole & 1 ? base : 1) * (abs(whole) & 2 ? square : whole == 4 ? square * square : 1);
  }
  if constexpr (is_same<T, float>) {
    if (fabs(exponent) <= 4) {
      if (0x1p-30f < x && x < 0x1p30f) return moderate_power(x, exponent);
      if (x == 0 && exponent > 0) return 0;  // common after a ReLU
    }
  }
  return pow(x, exponent);
}

// A quotient whose divisor is not tiny. In float32 it is within 2 ulp, or below 2^-126, and takes
// a fifth of the instructions: an exact one makes the activations compute-bound on half data.
__device__ double quick_divide(double a, double b) { return a / b; }
__device__ float quick_divide(float a, float b) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
  return a * reciprocal;
}

template <class T> __device__ T sigmoid(T x) { return quick_divide(T(1), 1 + exp(-x)); }

template <class T> __device__ T sigmoid_slope(T x) {
  const T tail = exp(-fabs(x));
  return quick_divide(tail, (1 + tail) * (1 + tail));
}

// The sigmoid plus x times its slope, from one exponential.
template <class T> __device__ T silu_slope(T x) {
  const T tail = exp(-fabs(x)), high = quick_divide(T(1), 1 + tail), low = tail * high;
  return (x < 0 ? low : high) + x * low * high;
}

template <class T> __device__ T hard_sigmoid(T x) {
  return x <= -3 ? T(0) : x >= 3 ? T(1) : (x + 3) * T(1.0 / 6);
}

// tanh(softplus(x)), from one exponential. Above 20 it rounds to 1.
template <class T> __device__ T mish_gate(T x) {
  const T power = exp(x > 20 ? T(20) : x), rise = power * (power + 2);
  return quick_divide(rise, rise + 2);
}

template <class T> __device__ T mish_slope(T x) {
  const T gate = mish_gate(x);
  return gate + x * sigmoid(x) * (x > 20 ? T(0) : 1 - gate * gate);
}

// The tanh form of GELU is x * sigmoid(FACTOR * (x + CUBE * x^3)).
constexpr double TANH_GELU_FACTOR = 1.59576912160573071176, TANH_GELU_CUBE = 0.044715;

template <class T> __device__ T tanh_gelu_exponent(T x) {
  return T(TANH_GELU_FACTOR) * x * (1 + T(TANH_GELU_CUBE) * x * x);
}

template <class T> __device__ T tanh_gelu_slope(T x) {
  x = fabs(x) > 40 ? copysign(T(40), x) : x;  // the slope is 0 or 1, and x^3 must not overflow
  const T exponent = tanh_gelu_exponent(x);
  const T rise = T(TANH_GELU_FACTOR) * (1 + T(3 * TANH_GELU_CUBE) * x * x);
  return sigmoid(exponent) + x * sigmoid_slope(exponent) * rise;
}

// Within 2 ulp, or 0 below 2^-126.
__device__ float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// The standard normal distribution, and its density.
__device__ double normal_cdf(double x) { return 0.5 * erfc(x * -0.70710678118654752440); }

// erfc is compute-bound on half data. The polynomial is a least-squares fit at Chebyshev nodes,
// with a relative error of about 1e-6 even in the tail.
__device__ float normal_cdf(float x) {
  constexpr float FIT[] = {-0.13934563f,  0.41194218f, -0.09786977f, -0.7099327f, 0.50091004f,
                           -0.034732305f, 0.6368998f,  1.4355828f,   -3.0034547f};
  const float t = quick_divide(1.0f, 1 + 0.3125f * fabs(x));
  float exponent = FIT[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) exponent = exponent * t + FIT[i];
  const float tail = t * quick_exp2(fmaf(-0.72134752f * x, x, exponent));
  return x < 0 ? tail : 1 - tail;
}

// The same in half the instructions, for a result that is rounded to a half type. The relative
// error is 1e-5 down to -7, where the value is 1e-12.
__device__ float rough_normal_cdf(float x) {
  constexpr float FIT[] = {-1.6143737e-6f, 5.6846224e-5f, -8.905436e-4f, 8.342542e-3f,
                           -0.053613413f,  -0.4588033f,   -1.1511328f,   -1.0f};
  float exponent = FIT[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) exponent = exponent * fabs(x) + FIT[i];
  const float tail = quick_exp2(exponent);
  return x < 0 ? tail : 1 - tail;
}

template <class T> __device__ T normal_pdf(T x) {
  return T(0.39894228040143267794) * exp(T(-0.5) * x * x);
}
