"""What an author most likely meant, where the file allows several readings.

The shape rules state facts and list readings. Every threshold that ranks those readings is here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxfix._sizes.algebra import Size

NEAR = 2  # an offset this small is taken to be meant as written
SMALL = 4  # a size up to this equals another by chance too often
LEAST_TELLING_SIZE = 7  # with no other evidence, a smaller number is not matched with a size
LEAST_WHOLE_BLOCK = 4  # `8 - n % 8` adds a whole block to a multiple; less is plain padding
LARGEST_BLOCK = 1024  # to whose multiples an axis may have been padded
SHARES = (2, 3, 4)  # a cut may lie at a half, a third or a quarter of its axis


def likely_cut(
    size: Size, number: int, readings: Mapping[str, Size], related: Sequence[Size]
) -> str | None:
    """Return the likely reading of a cut at `number` along an axis of `size`, if there is one.

    `related` has the sizes in the graph that equal the number at export. A cut at 11 of `seq=12`
    gives "end", one at 1 gives "start", and one at 7 gives None.
    """
    whole, from_end = size.traced, size.traced - number
    if max(number, from_end) <= NEAR:
        return None
    if related and number > NEAR and readings["end"] not in related:
        return next((str(s) for s in related if s.symbol and str(s) in readings), None)
    if number < from_end and (number <= NEAR or (4 * number < whole and not related)):
        return "start"
    if number > from_end + 1 and (from_end <= NEAR or readings["end"] in related):
        return "end"
    divides = "share" in readings and (size * number).divide(whole) is not None
    return "share" if divides else None


def blocks(length: int, rounded: int) -> list[int]:
    """Return each block size to whose nearest multiple `rounded` may be `length`, rounded.

    For 13 and 16 those are 4, 8 and 16.
    """
    change = rounded - length
    least = change if change >= LEAST_WHOLE_BLOCK else abs(change) + 1
    fitting = range(least, min(rounded, LARGEST_BLOCK) + 1) if change else ()
    return [block for block in fitting if rounded % block == 0]
