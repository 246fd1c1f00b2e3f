// From float32 sums to results of a half type.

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

