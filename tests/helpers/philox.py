"""A Philox in plain integers. test_dropout.py checks it against the published test vectors."""

import functools


@functools.cache
def philox(key, counter):
    """Return Philox4x32-10's result. All three are little-endian integers."""
    words = [counter >> 32 * i & 0xFFFFFFFF for i in range(4)]
    for turn in range(10):
        keys = (key + turn * 0x9E3779B9) % 2**32, (key // 2**32 + turn * 0xBB67AE85) % 2**32
        high0, low0 = divmod(0xD2511F53 * words[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * words[2], 2**32)
        words = high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0
    return sum(word << 32 * i for i, word in enumerate(words))
