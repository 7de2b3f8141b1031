"""When to make a check that is too slow for every step."""


def is_due(count: int) -> bool:
    """Early, since most faults show at once though the first step may be harmless, then seldom."""
    return count in (1, 2, 5, 20, 100) or count % 1000 == 0
