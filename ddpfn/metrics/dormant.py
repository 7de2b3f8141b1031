"""A metric in a checkpoint, which holds no code."""

from typing import Any

import attrs

from ddpfn.metrics.values import BY_STEP, Gather, is_mergeable
from ddpfn.util import tree


@attrs.frozen
class Dormant(tree.Leaf):
    """A saved metric: its data without its code, which the next live one of its key brings."""

    kind: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, metric: Any) -> Any:
        if type(metric) in (*BY_STEP, Dormant):
            return metric
        # Functions and modules are code. So a Gather's `then` is saved only if it is None.
        data = {k: v for k, v in _fields(metric) if not callable(v)}
        inner = {k: cls.of(v) for k, v in data.items() if is_mergeable(v)}
        return cls(type(metric).__name__, data | inner)

    def woken(self, live: Any) -> Any:
        pairs = [(k, self.fields.get(k, v), v) for k, v in _fields(live)]
        woken = [(k, old.woken(new) if type(old) is Dormant else old) for k, old, new in pairs]
        return tree.rebuild(live, woken)

    def without_code(self) -> Any:
        """The metric, if it needs no code of the user's. Otherwise None."""
        plain = self.kind == "Gather" and "then" in self.fields
        return self.woken(Gather([])) if plain else None


def _fields(metric: Any) -> list[tuple[str, Any]]:
    if isinstance(metric, tuple):
        return tree.children(metric) or []
    return list(tree.attributes(metric).items())
