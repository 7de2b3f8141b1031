"""Give every rank all ranks' messages, in as many rounds as the logarithm of their number.

gloo's own all-gather and all-reduce are rings, in which a message passes through every rank.
Here two blocks of ranks trade what they know in each round, and so become one block.
"""

from collections.abc import Callable

from ddpfn.comm.group import Shorten

#: From a peer, what to send it if anything, and whether to receive: what it has sent.
Trade = Callable[[int, list[bytes] | None, bool], list[bytes]]


def swapped(rank: int, size: int, message: bytes, shorten: Shorten, trade: Trade) -> list[bytes]:
    # The first ranks form pairs, whose second hands over to the first, so a power of two is left.
    left = 1 << size.bit_length() - 1
    pairs, known = size - left, [message]
    is_paired = rank < 2 * pairs
    if is_paired and rank % 2:
        return trade(rank - 1, known, True)
    if is_paired:
        known += trade(rank + 1, None, True)
    place = rank // 2 if is_paired else rank - pairs
    for distance in (1 << power for power in range(left.bit_length() - 1)):
        other = place ^ distance
        peer = 2 * other if other < pairs else other + pairs
        # The first of a block passes on all that rank 0 is to have.
        is_first, is_lower = place % distance == 0, place < other
        theirs = trade(peer, shorten(known, is_first and not is_lower), True)
        mine = shorten(known, is_first and is_lower)
        known = mine + theirs if is_lower else theirs + mine
    if is_paired:
        trade(rank + 1, shorten(known, False), False)
    return known
