// Element types and conversions. No CUDA header is used: they are a separate install, and
// compiling them takes longer than the kernels do.

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// The value in a type that has arithmetic.
template <class T> __device__ T widen(T x) { return x; }
__device__ float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }
__device__ float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T> using Wide = decltype(widen(T()));
template <class T> constexpr bool is_float = is_same<Wide<T>, float> || is_same<Wide<T>, double>;

// The lowest value of a widened type: -inf for floats.
template <class T> __device__ T lowest() {
  if constexpr (is_float<T>) {
    return __uint_as_float(0xff800000);
  } else {
    return T(T(-1) < T(0) ? ~0ull << (8 * sizeof(T) - 1) : 0);
  }
}

// Rounds half to even and saturates; NaN gives 0.
template <class To, class From> __device__ To to_integer(From x) {
  constexpr bool is_signed = To(-1) < To(0);
  constexpr uint64 highest = ~0ull >> (64 - 8 * sizeof(To) + is_signed);
  constexpr int64 least = is_signed ? -int64(highest) - 1 : 0;
  if constexpr (is_same<From, float> && sizeof(To) <= 2) {
    int32 whole;  // one instruction does it all
    if constexpr (is_same<To, int8>) asm("cvt.rni.s8.f32 %0, %1;" : "=r"(whole) : "f"(x));
    if constexpr (is_same<To, uint8>) asm("cvt.rni.u8.f32 %0, %1;" : "=r"(whole) : "f"(x));
    if constexpr (is_same<To, int16>) asm("cvt.rni.s16.f32 %0, %1;" : "=r"(whole) : "f"(x));
    if constexpr (is_same<To, uint16>) asm("cvt.rni.u16.f32 %0, %1;" : "=r"(whole) : "f"(x));
    return To(whole);
  } else if constexpr (is_float<From>) {
    // The highest value may not be a float, but the power of two after it is.
    constexpr From ceiling = From(highest / 2 + 1) * 2;
    const From whole = rint(x);
    if (x != x) return 0;
    return whole >= ceiling ? To(highest) : whole <= From(least) ? To(least) : To(whole);
  } else {
    if (int64(x) < 0 && !is_same<From, uint64>) return To(max(int64(x), least));
    return To(min(uint64(x), highest));
  }
}

// Stores a widened value as any element type.
template <class To, class From> __device__ To convert(From x) {
  if constexpr (is_same<To, From>) {
    return x;
  } else if constexpr (is_same<To, float16>) {
    float16 narrow;
    if constexpr (is_same<From, double>) {
      asm("cvt.rn.f16.f64 %0, %1;" : "=h"(narrow.bits) : "d"(x));
    } else {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(float(x)));
    }
    return narrow;
  } else if constexpr (is_same<To, bfloat16>) {
    const float wide = float(x);
#if __CUDA_ARCH__ >= 800
    bfloat16 narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(wide));
    return narrow;
#else
    const uint32 bits = __float_as_uint(wide);
    return {uint16(wide != wide ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
  } else if constexpr (is_same<To, bool> || is_same<To, float> || is_same<To, double>) {
    return To(x);
  } else {
    return to_integer<To>(x);
  }
}
