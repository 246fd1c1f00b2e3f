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
struct float8_e4m3fn {
  static constexpr int FRACTION_BITS = 3, BIAS = 7, LARGEST_CODE = 0x7e;
  uint8 bits;
};
struct float8_e5m2 {
  static constexpr int FRACTION_BITS = 2, BIAS = 15, LARGEST_CODE = 0x7b;
  uint8 bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_float8 = is_same<T, float8_e4m3fn> || is_same<T, float8_e5m2>;

// The float8 conversions in software, with the bits that the instructions of sm_89 and later give.
template <class T> __device__ float decode_float8(T x) {
  const uint32 code = x.bits & 0x7f, sign = uint32(x.bits & 0x80) << 24;
  if (is_same<T, float8_e5m2> && code == 0x7c) return __uint_as_float(sign | 0x7f800000);
  if (code > T::LARGEST_CODE) return __uint_as_float(0x7fffffff);
  // Multiplying by 2^(127 - BIAS) corrects the exponent, of subnormals too.
  const float scale = __uint_as_float((254 - T::BIAS) << 23);
  return __uint_as_float(sign | code << (23 - T::FRACTION_BITS)) * scale;
}

template <class T> __device__ T encode_float8(float x) {
  constexpr int DROPPED = 23 - T::FRACTION_BITS;
  constexpr uint32 REBIAS = (127 - T::BIAS) << 23, SMALLEST_NORMAL = REBIAS + (1 << 23);
  if (x != x) return {0x7f};
  const uint32 magnitude = __float_as_uint(x) & 0x7fffffff, sign = __float_as_uint(x) >> 24 & 0x80;
  const uint32 half = (1 << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);  // ties go to even
  const uint32 normal = min((magnitude - REBIAS + half) >> DROPPED, uint32(T::LARGEST_CODE));
  const uint32 subnormal = __float2uint_rn(fabsf(x) * (1 << (T::BIAS - 1 + T::FRACTION_BITS)));
  return {uint8(sign | (magnitude < SMALLEST_NORMAL ? subnormal : normal))};
}

// The value in a type that has arithmetic.
template <class T> __device__ T widen(T x) { return x; }
__device__ float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }
__device__ float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T> __device__ float from_float8(T x) {
#if __CUDA_ARCH__ >= 890
  uint32 pair;
  if constexpr (is_same<T, float8_e4m3fn>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16(x.bits)));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(uint16(x.bits)));
  }
  return widen(float16{uint16(pair)});
#else
  return decode_float8(x);
#endif
}
__device__ float widen(float8_e4m3fn x) { return from_float8(x); }
__device__ float widen(float8_e5m2 x) { return from_float8(x); }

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

// Rounds half to even, once, and saturates, infinities too; NaN gives 0x7f.
template <class To, class From> __device__ To to_float8(From x) {
  float wide;
  if constexpr (is_same<From, double>) {
    // Round to odd: the last bit says whether any later one was set, which is all that ties need.
    const float truncated = __double2float_rz(x);
    wide = __uint_as_float(__float_as_uint(truncated) | (truncated != x));
  } else {
    wide = float(x);  // an integer that a float cannot hold saturates either way
  }
#if __CUDA_ARCH__ >= 890
  uint16 pair;  // the last operand goes to the low byte
  if constexpr (is_same<To, float8_e4m3fn>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(wide));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(wide));
  }
  return {uint8(pair)};
#else
  return encode_float8<To>(wide);
#endif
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
    return {uint16(wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
  } else if constexpr (is_float8<To>) {
    return to_float8<To>(x);
  } else if constexpr (is_same<To, bool> || is_same<To, float> || is_same<To, double>) {
    return To(x);
  } else {
    return to_integer<To>(x);
  }
}
