// The generator of dropout and of the random numbers.

struct Draws {
  uint32 words[4];
  // A 16-bit field, and a 64-bit half.
  __device__ uint32 operator[](int i) const { return words[i / 2] >> i % 2 * 16 & 0xffff; }
  __device__ uint64 half(int i) const { return uint64(words[2 * i + 1]) << 32 | words[2 * i]; }
};

// Philox4x32-10, for a counter of two halves.
__device__ Draws philox(uint64 key, uint64 low, uint32 high) {
  uint32 a = low, b = low >> 32, c = high, d = 0, keys[] = {uint32(key), uint32(key >> 32)};
  UNROLL(round, 10) {
    const uint64 first = uint64(a) * 0xD2511F53u, second = uint64(c) * 0xCD9E8D57u;
    a = uint32(second >> 32) ^ b ^ keys[0], b = uint32(second);
    c = uint32(first >> 32) ^ d ^ keys[1], d = uint32(first);
    keys[0] += 0x9E3779B9u, keys[1] += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}
