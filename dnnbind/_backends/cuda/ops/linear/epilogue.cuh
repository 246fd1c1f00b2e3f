// From float32 sums to results of a half type.

// Activations that are as accurate as the rounded result needs. With the table's, which take over
// twice the instructions, a thin product would be compute-bound.
struct RoughSilu {
  __device__ static float apply(const uint64*, float x) {
    return quick_divide(x, 1 + quick_exp2(-1.44269504f * x));
  }
};

struct RoughHardswish {
  __device__ static float apply(const uint64*, float x) {
    return x * __saturatef(fmaf(x, 1.0f / 6, 0.5f));
  }
};

// Rounds two sums to a half type, in one instruction and one register.
template <class T> __device__ uint32 pack(float low, float high) {
  uint32 pair = 0;
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#endif
  return pair;
}

