"""Cut a number of things into even parts."""

import functools
import itertools


@functools.lru_cache(maxsize=64)
def even_parts(count: int, parts: int) -> tuple[tuple[int, int], ...]:
    """Contiguous bounds whose sizes differ by at most one, the larger ones first."""
    size, extra = divmod(count, parts)
    return tuple(itertools.pairwise(part * size + min(part, extra) for part in range(parts + 1)))
