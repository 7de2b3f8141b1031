"""Answer the collectives of a loss whose rows are run in slices, one slice after another.

The slices are run once to learn what each collective returns, and again to learn the gradient of
the loss with respect to those results. The real pass then gives each slice the results as
constants, and sends that gradient back through what the slice put in.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.loss import graph
from ddpfn.loss.counting import Root
from ddpfn.loss.rules import Key
from ddpfn.util import tree


class CannotReplay(RuntimeError):
    pass


class _Call(NamedTuple):
    """A collective, with what one or several slices have put into it."""

    name: str
    values: list[Any]
    #: Which of the values need a gradient.
    live: list[bool]

    def joined(self, other: "_Call") -> "_Call":
        if self.name != other.name:
            raise CannotReplay(
                f"with_no_sync: one slice of the batch calls {self.name} where another calls "
                f"{other.name}. Every slice must make the same calls in the same order."
            )
        pairs = zip(self.values, other.values, strict=True)
        values = [torch.cat(pair) if self.gathers else pair[0] + pair[1] for pair in pairs]
        return _Call(self.name, values, list(map(max, self.live, other.live)))

    @property
    def gathers(self) -> bool:
        return self.name == "all_gather"


def _joined(parts: list[list[_Call]]) -> list[_Call]:
    """The calls that every part has reached, each with all the parts' values."""
    calls = parts[0] if parts else []
    for part in parts[1:]:
        calls = [ours.joined(theirs) for ours, theirs in zip(calls, part, strict=False)]
    return calls


class Answers:
    """The collectives of one run of one slice."""

    def __init__(
        self,
        results: list[_Call],
        gradients: dict[tuple[int, int], Tensor],
        starts: list[int],
        learning: bool,
    ) -> None:
        """The first three are as in `Replay`, with the `starts` of this slice."""
        self._results, self._gradients, self._starts = results, gradients, starts
        #: This is a rehearsal, so the results take a gradient.
        self.learning = learning
        self._closed = False
        self.calls: list[_Call] = []
        #: The results that can take a gradient, by the number of the call and of the value.
        self.leaves: dict[tuple[int, int], Tensor] = {}

    def close(self) -> None:
        self._closed = True

    def roots(self) -> list[Root]:
        """Where the gradient of the results enters this slice's graph."""
        roots = []
        for (number, position), gradient in self._gradients.items():
            call = self.calls[number] if number < len(self.calls) else None
            if call is not None and call.live[position]:
                value, start = call.values[position], self._starts[number]
                mine = gradient[start : start + len(value)] if call.gathers else gradient
                roots.append(Root((value * mine.to(value.device).conj()).sum().real, 1, None))
        return roots

    def zero_roots(self, loss: Tensor | None) -> list[Root]:
        """Roots that reach the loss and all that went into its collectives, and add nothing."""
        values = [loss, *(value for call in self.calls for value in call.values)]
        live = [value for value in values if isinstance(value, Tensor) and value.requires_grad]
        return [Root(value.sum().real * 0, 1, None) for value in live]

    def __call__(self, name: str, values: list[Any]) -> list[Any]:
        if self._closed:
            raise CannotReplay(
                f"with_no_sync: {name} was called again during backward, as by activation "
                "checkpointing. Call it outside the part that is checkpointed."
            )
        number, live = len(self.calls), [getattr(v, "requires_grad", False) for v in values]
        # Copies, since the loss may go on to change a tensor in place.
        self.calls.append(call := _Call(name, tree.map_tensors(Tensor.clone, values), live))
        # Until the result is known, the slice's own values stand in for it.
        known = number < len(self._results) and self._results[number].name == name
        result, answers = self._results[number] if known else call, []
        for index, value in enumerate(result.values):
            if isinstance(value, Tensor):
                value = value.detach().to(values[index].device)
                if result.live[index] and self.learning:
                    self.leaves[number, index] = value.requires_grad_()
                value = value.clone()
            answers.append(value)
        return answers


class Replay:
    def __init__(self) -> None:
        self._results: list[_Call] = []
        #: The loss's gradient for each result, by the number of the call and of the value.
        self._gradients: dict[tuple[int, int], Tensor] = {}
        #: For each slice and call, the first of the slice's rows among those gathered.
        self._starts: list[list[int]] = []
        self._rounds = 0
        self._begin_round()

    def _begin_round(self) -> None:
        self._heard: list[list[_Call]] = []
        self._learnt: dict[tuple[int, int], Tensor] = {}
        self._chained = False

    @property
    def in_use(self) -> bool:
        return bool(self._results)

    def answers(self, index: int, learning: bool) -> Answers:
        starts = self._starts[index] if index < len(self._starts) else []
        return Answers(self._results, self._gradients, starts, learning)

    def learn(self, answers: Answers, roots: list[Root], denominators: dict[Key, float]) -> None:
        """Take in one slice's run. A run that failed has no roots."""
        leaves = answers.leaves
        inputs = (v for call in answers.calls for v in call.values if isinstance(v, Tensor))
        reached = set(map(id, graph.walk(*inputs).leaves))
        self._chained |= any(id(leaf) in reached for leaf in leaves.values())
        self._heard.append(tree.map_tensors(Tensor.detach, answers.calls))
        scaled = [
            root.tensor * root.weight / (1 if root.key is None else denominators[root.key])
            for root in roots
            if root.tensor.requires_grad and (root.key is None or denominators.get(root.key))
        ]
        if scaled and leaves and len(answers.calls) == len(self._results):
            found = torch.autograd.grad(scaled, list(leaves.values()), allow_unused=True)
            _add(
                self._learnt, {at: g for at, g in zip(leaves, found, strict=True) if g is not None}
            )

    def end_round(self, group: Group, counts_stood: bool) -> bool:
        """End a round, and say whether it has confirmed the one before. A collective."""
        mine = _joined(self._heard) if self._heard else None
        reached = {len(calls) for calls in self._heard}
        by_rank = group.gather_objects(
            "the collectives of the slices",
            (mine, self._learnt, self._chained, reached),
            "all_gather",
        )
        results = _joined([calls for calls, *_ in by_rank if calls is not None])
        gradients: dict[tuple[int, int], Tensor] = {}
        for _, learnt, *_ in by_rank:
            _add(gradients, learnt)
        confirmed = not results or (counts_stood and _alike(results, self._results))
        if any(chained for *_, chained, _ in by_rank):  # A result went into a later collective.
            confirmed = confirmed and _alike(gradients, self._gradients)
        self._rounds += 1
        # Each round makes one more result, or gradient, right. Kernels may vary in the last bits.
        confirmed = confirmed or self._rounds > 2 * len(results) + 2
        if confirmed and len(numbers := set().union(*(reached for *_, reached in by_rank))) > 1:
            raise CannotReplay(
                f"with_no_sync: the loss makes {min(numbers)} collectives on one slice of the "
                f"batch and {max(numbers)} on another. Every slice must make the same calls."
            )
        before = [calls for calls, *_ in by_rank[: group.rank] if calls is not None]
        self._starts, start = [], [sum(_rows(p[n]) for p in before) for n in range(len(results))]
        for calls in self._heard:
            self._starts.append(start)
            start = [first + _rows(call) for first, call in zip(start, calls, strict=False)]
        self._results, self._gradients = results, gradients if _fit(results, self._results) else {}
        self._begin_round()
        return confirmed


def _rows(call: _Call) -> int:
    return len(call.values[0]) if call.gathers else 0


def _add(total: dict[Any, Tensor], more: dict[Any, Tensor]) -> None:
    for key, tensor in more.items():
        total[key] = total[key] + tensor if key in total else tensor


def _fit(new: Any, old: Any) -> bool:
    shapes = ({at: getattr(v, "shape", ()) for at, v in tree.leaves(one)} for one in (new, old))
    return next(shapes) == next(shapes)


def _alike(new: Any, old: Any) -> bool:
    before = dict(tree.leaves(old))
    return _fit(new, old) and all(
        tree.checksum(value) == tree.checksum(before[at]) for at, value in tree.leaves(new)
    )
