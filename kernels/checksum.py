"""The XXH3-128 of chunks that lie on a device, as the pool's disks record it: of a key, and then of the chunk.

XXH3 sums each kibibyte into eight lanes, and scrambles the lanes between two kibibytes. The device makes the sums, so
only a sixteenth of the bytes reaches the host, which does the scrambling.
"""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from numpy.typing import NDArray

# The constants of XXH3's specification.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_SMALL_PRIMES = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIMES = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_FIRST_LANES = _SMALL_PRIMES[2], *_PRIMES[:4], _SMALL_PRIMES[1], _PRIMES[4], _SMALL_PRIMES[0]
_AVALANCHE = 0x165667919E3779F9
_LOW_HALF = (1 << 32) - 1
_WORD = (1 << 64) - 1


def checksums(keys: Sequence[bytes], chunks_NB: torch.Tensor) -> list[bytes]:
    """Each key has 16 bytes, and each row of uint8 is whole kibibytes."""
    device = chunks_NB.device
    num_bytes = 16 + chunks_NB.shape[1]
    key_words = torch.frombuffer(bytearray(b"".join(keys)), dtype=torch.int64).view(-1, 2).to(device)
    words = torch.cat([key_words, chunks_NB.view(torch.int64)[:, :-2]], 1).view(len(keys), -1, 16, 8)
    last_words = chunks_NB[:, -64:].view(torch.int64)[:, None, None]
    sums = torch.cat([_sum_stripes(words, range(0, 128, 8)), _sum_stripes(last_words, [121])], 1)
    lanes = _scramble(sums.cpu().numpy().view(np.uint64), np.array(_FIRST_LANES, np.uint64), _secret_words(128))
    starts = {117: ~(num_bytes * _PRIMES[1]), 11: num_bytes * _PRIMES[0]}
    return [b"".join(_merge(row ^ _secret_words(at), start) for at, start in starts.items()) for row in lanes]


def _secret_words(offset: int) -> NDArray[np.uint64]:
    return np.frombuffer(_SECRET[offset : offset + 64], np.uint64).copy()


def _sum_stripes(words: torch.Tensor, secret_offsets: Sequence[int]) -> torch.Tensor:
    """From [chunks, kibibytes, stripes, lanes]. Int64 wraps as the unsigned type does."""
    secrets = torch.from_numpy(np.stack([_secret_words(at) for at in secret_offsets]).view(np.int64))
    mixed = words ^ secrets.to(words.device)
    products = (mixed >> 32).bitwise_and_(_LOW_HALF).mul_(mixed.bitwise_and_(_LOW_HALF))
    return products.sum(2) + words.sum(2).unflatten(2, (4, 2)).flip(3).flatten(2)


@numba.njit(cache=True, nogil=True)
def _scramble(sums: NDArray[np.uint64], first: NDArray[np.uint64], secret: NDArray[np.uint64]) -> NDArray[np.uint64]:
    lanes = sums[:, -1].copy()
    for chunk, lane in np.ndindex(lanes.shape):
        value = first[lane]
        for each in sums[chunk, :-1, lane]:
            value += each
            value = (value ^ (value >> np.uint64(47)) ^ secret[lane]) * np.uint64(_SMALL_PRIMES[0])
        lanes[chunk, lane] += value
    return lanes


def _merge(lanes: NDArray[np.uint64], start: int) -> bytes:
    products = [first * second for first, second in lanes.reshape(4, 2).tolist()]
    value = (start + sum(each >> 64 ^ each & _WORD for each in products)) & _WORD
    value = (value ^ value >> 37) * _AVALANCHE & _WORD
    return (value ^ value >> 32).to_bytes(8)
