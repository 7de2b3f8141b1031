"""Notice an optimizer's or a scheduler's option that has changed, since a resume ignores it."""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ddpfn.state import walks
from ddpfn.util import tree

#: The parts of an `opt_state` that have options, and whose those are.
_OWNERS = {"groups": "optimizer", "attributes": "optimizer", "schedulers": "scheduler"}
#: A larger tensor is data, and no option.
_MOST_VALUES = 16


def of(start: Any) -> dict[str, Any]:
    """As plain values, by paths such as `groups[0][0]['lr']`: first the state, then the group."""
    found = {}
    saved = [one.opt_state for one in walks.states_in(start) if one.opt_state]
    for part in _OWNERS:
        for number, tables in enumerate(one[part] for one in saved):
            for index, table in enumerate([tables] if isinstance(tables, Mapping) else tables):
                for name, value in table.items():
                    path = f"{part}[{number}][{index}][{name!r}]"
                    found[path] = _plain(value)
                    # Versions 1 and 2 have only the single numbers inside a container.
                    found |= {at: _plain(leaf) for at, leaf in tree.leaves(value, path)}
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        small = math.prod(value.shape) <= _MOST_VALUES
        return _plain(value.squeeze().tolist()) if small else None
    if isinstance(value, collections.Counter | set | frozenset):
        items = value.elements() if isinstance(value, collections.Counter) else value
        return sorted(map(_plain, items), key=lambda item: (len(repr(item)), repr(item)))
    if isinstance(value, Mapping):
        return [[_plain(key), _plain(child)] for key, child in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    # The text of any other object may hold its address.
    return value if type(value) in tree.FIXED else getattr(value, "__name__", type(value).__name__)


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Words for each option that differs, or nothing."""
    found: dict[str, str] = {}
    for path, value in now.items():
        if path in saved and not _same(saved[path], value):
            owner, name = _OWNERS[path.partition("[")[0]], path.split("'")[1]
            found.setdefault(
                name, f"the {owner}'s {name} was changed from {saved[path]} to {value}"
            )
    derived = ("initial_lr", "base_lrs", "_last_lr") if "lr" in found else ("_last_lr",)
    return ", and ".join(text for name, text in found.items() if name not in derived)


def _same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is list:
        return len(a) == len(b) and all(map(_same, a, b))
    if type(a) is type(b) is float:  # A float32 tensor holds about seven digits.
        return math.isclose(a, b, rel_tol=1e-7) or (math.isnan(a) and math.isnan(b))
    return a == b
