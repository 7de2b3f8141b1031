"""Cut a number of things into even parts."""

import itertools


def even_parts(count: int, parts: int) -> list[tuple[int, int]]:
    """Contiguous bounds whose sizes differ by at most one, the larger ones first."""
    size, extra = divmod(count, parts)
    return list(itertools.pairwise(part * size + min(part, extra) for part in range(parts + 1)))
