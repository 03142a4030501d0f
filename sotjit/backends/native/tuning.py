"""The block sizes of kernels and loops, derived from the sizes of a CPU's caches.

Nothing here is timed. A block size decides the order in which floats are added, so choosing it by
a clock would make results differ from run to run. `Tuning` is part of `Target`, and so of the key
of every compiled program in the disk cache.
"""

from __future__ import annotations

from typing import NamedTuple

CACHE_LINE_BYTES = 64
_KB = 1024


class Tuning(NamedTuple):
    """Block sizes for one cache hierarchy. They count elements, unless the name says bytes.

    `mc`, `kc` and `nc` are the rows, depth and columns of a block of the GEMM `c = a @ b`.
    """

    l1_bytes: int  # A `b` of up to this size is read in place, as packing would gain nothing.
    b_block_bytes: int  # A `kc` by `nc` block of `b`, which stays in L2. It decides `nc`.
    mc: int
    kc: int
    quantized_mc: int  # The rows that are rounded to 8 bits at a time, and then stay in L2.
    band_image_bytes: int  # From this size, convolutions of an image take turns, band by band,
    band_weight_bytes: int  # if none has a larger weight than this, which each band reads again.
    packed_a_mc: int  # For a transposed `a`, whose blocks are packed too.
    packed_a_kc: int
    unpacked_b_kc: int  # For a `b` that is read in place because `a` has few rows.
    unpacked_b_nc: int
    gemv_nc: int  # For matrix-vector products, whose block of `c` stays in L1.
    recurrent_weight_bytes: int  # A weight of up to this size stays in L2 between time steps.
    attention_score_bytes: int  # The scores of one block of queries.
    winograd_mc: int  # The image tiles that are transformed at a time.
    winograd_kc: int
    loop_tile: int  # One tile of a chain of loops. Several arrays of this length fit in L1.
    # Whether one stream reads memory at full speed, which software prefetches only slow down.
    has_fast_prefetcher: bool = False
    can_bypass_caches: bool = False  # A non-temporal load is as fast, and evicts nothing from L3.

    @classmethod
    def for_caches(cls, l1_bytes: int | None = None, l2_bytes: int | None = None) -> Tuning:
        """The block sizes for a core's L1 data cache and L2 cache. None is an unknown size.

        Zen 3 (32 KB and 512 KB), Ice Lake (48 KB and 1.25 MB) and Zen 5 (48 KB and 1 MB) all get
        `kc` = 512 and blocks of `b` of 256 KB. Those were measured to be best on the first two.
        """
        l1 = _power_of_two(l1_bytes or 32 * _KB, 16 * _KB, 64 * _KB)
        l2 = _power_of_two(l2_bytes or 512 * _KB, 128 * _KB, 4096 * _KB)
        # Half of a small L2, and a quarter of a large one, which `a` and `c` also pass through.
        b_block = min(l2 // 2, max(l2 // 4, 256 * _KB))
        kc = l1 // 64  # Six rows of float32 then take three eighths of L1.
        return cls(
            l1_bytes=l1,
            b_block_bytes=b_block,
            mc=24,
            kc=kc,
            quantized_mc=192,
            band_image_bytes=l2 // 2,
            band_weight_bytes=2 * l2,
            packed_a_mc=48,
            packed_a_kc=kc // 4,
            unpacked_b_kc=kc // 8,
            unpacked_b_nc=512,
            gemv_nc=l1 // 8,
            recurrent_weight_bytes=2 * b_block,
            attention_score_bytes=b_block // 2,
            winograd_mc=24,
            winograd_kc=kc // 8,
            loop_tile=l1 // 8,
        )


def _power_of_two(size: int, low: int, high: int) -> int:
    """`size` rounded down to a power of two between `low` and `high`.

    CPUs with similar caches then round their sums alike, and an absurd size that a virtual machine
    reports does no harm.
    """
    return 1 << (min(max(size, low), high).bit_length() - 1)
