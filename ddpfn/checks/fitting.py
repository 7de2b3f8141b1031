"""Compare a loss on some rows whole with the same rows in slices."""

import collections
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.checks.scratch import Trial
from ddpfn.loss.plan import Place, Plan
from ddpfn.loss.rules import LOSS, Key, Rule, sizes
from ddpfn.loss.terms import Term

# By the narrowest dtype in use, the relative error that rounding may cause in a value and in a
# gradient. A gradient has more, since rounding can switch a ReLU on or off.
_ROUNDING = {
    torch.bfloat16: (2e-2, 1e-1),
    torch.float16: (4e-3, 5e-2),
    torch.float32: (1e-4, 5e-3),
    torch.float64: (1e-8, 1e-6),
}
# A value whose parts cancel is rounded as those parts are, which are taken to be at least this.
_LEAST_VALUE = 0.01
# A gradient far smaller than its neighbours may be all rounding, as a bias before a norm layer is.
_LEAST_GRADIENT = 0.05
_RERUNS = 3


@attrs.frozen
class Tolerance:
    value: float
    gradient: float
    #: More runs of the whole rows, with other random numbers. They show what is only noise.
    reruns: tuple[Trial, ...] = ()

    @classmethod
    def of(cls, dtypes: Set[torch.dtype], device: torch.device) -> "Tolerance":
        dtype = next((dtype for dtype in _ROUNDING if dtype in dtypes), torch.float32)
        # An accelerator may multiply float32 with the 10 bits that float16 has.
        coarse = dtype == torch.float32 and device.type != "cpu"
        return cls(*_ROUNDING[torch.float16 if coarse else dtype])

    def with_noise(self, run_whole: Callable[[int], Trial]) -> "Tolerance":
        """`run_whole` takes a seed. This is worth its time only once a difference has been seen."""
        return attrs.evolve(self, reruns=tuple(map(run_whole, range(1, _RERUNS + 1))))

    def tensor_error(
        self, wanted: Tensor, got: Tensor | None, others: Sequence[Tensor | None], slack: float = 0
    ) -> float:
        """How far off a sample is, or 0 if that is only rounding, or noise as in `others`."""
        if not wanted.isfinite().all():
            return 0

        def distance(other: Tensor | None) -> float:
            return float((wanted if other is None else other - wanted).norm().nan_to_num(math.inf))

        size, noise = float(wanted.norm()), max(map(distance, others), default=0)
        is_off = distance(got) > self.gradient * size + 4 * noise + slack
        return (distance(got) / size if size else math.inf) if is_off else 0

    def allows(self, whole: float, parts: list[float], others: list[float]) -> bool:
        size = max(abs(whole) + sum(map(abs, parts)), _LEAST_VALUE)
        noise = max((abs(other - whole) for other in others), default=0)
        return abs(sum(parts) - whole) <= self.value * size + 10 * noise


def fixed_term_counts(plan: Plan, trials: list[Trial]) -> dict[Place, bool]:
    """That of `plan`, with the places at which these trials have made several terms."""
    numbers: dict[Place, set[int]] = {}
    for _, scalars in (one for trial in trials for one in trial.slices):
        for name, terms in scalars.items():
            for place, group in plan.by_place(name, terms).items():
                numbers.setdefault(place, set()).add(len(group))
    loops = {place: len(found) == 1 for place, found in numbers.items() if max(found) > 1}
    return {
        **plan.has_fixed_term_count,
        **{at: new and plan.has_fixed_term_count.get(at, True) for at, new in loops.items()},
    }


def keyed(plan: Plan, trial: Trial) -> list[tuple[int, dict[Key, Term]]]:
    """For each slice, its rows and the terms of all its scalars."""
    return [
        (rows, {k: t for name, terms in scalars.items() for k, t in plan.keyed(name, terms)})
        for rows, scalars in trial.slices
    ]


def over_targets(plan: Plan, whole: Trial) -> set[Key]:
    """On several rows, a term that is divided by their number shows a plain one above 1."""
    [(_, terms)] = keyed(plan, whole)
    return {key for key, term in terms.items() if term.most is not None or term.floor}


def fits(
    plan: Plan, whole: Trial, sliced: Trial, tolerance: Tolerance
) -> tuple[dict[Key, set[Rule]], dict[Key, float]]:
    """For each term, the rules that give its whole value. For those with none, how far off."""
    [(rows, terms)], slices = keyed(plan, whole), keyed(plan, sliced)
    reruns = [keyed(plan, one)[0][1] for one in tolerance.reruns]
    found: dict[Key, set[Rule]] = {}
    errors = {}
    for key, term in terms.items():
        value = term.factor * term.value
        if not math.isfinite(abs(value)) or 0 in (term.length, term.divisor):
            continue  # These rows count nothing, and so are no evidence.
        parts = [(size, others[key]) for size, others in slices if key in others]
        others = [one[key].factor * one[key].value for one in reruns if key in one]
        sums = {rule: _weighted(rule, term, parts, rows) for rule in Rule if rule is not Rule.SHARE}
        found[key] = {
            rule for rule, got in sums.items() if got and tolerance.allows(value, got, others)
        }
        if Rule.SUM in found[key] and any(part.shape != term.shape for _, part in parts):
            found[key] -= {Rule.ROWS}  # The values cannot tell these apart while they are zero.
        if len(parts) == 1 and Rule.SUM in found[key]:
            found[key] -= {Rule.SLICES}  # One slice is no evidence for a mean over slices.
        if term.floor and term.counted < term.floor:
            found[key] -= {Rule.SUM}  # A count that is held at its floor looks like a constant.
        if not found[key]:
            errors[key] = relative(sum(sums[Rule.ROWS] or []), value)
    return found, errors


def slices_with_a_value(plan: Plan, sliced: Trial) -> collections.Counter[Key]:
    """In how many slices each term is not zero."""
    found = (pair for _, terms in keyed(plan, sliced) for pair in terms.items())
    return collections.Counter(key for key, term in found if abs(term.factor * term.value) > 0)


def _weighted(
    rule: Rule, whole: Term, parts: list[tuple[int, Term]], rows: int
) -> list[Any] | None:
    """What each slice adds under `rule`, if the slices' counts add up to the whole's."""
    found = [sizes(rule, term, size, rows) for size, term in [(rows, whole), *parts]]
    if None in found:
        return None
    (size, count), *pairs = filter(None, found)
    if rule in (Rule.SUM, Rule.SLICES):
        size = 1 if rule is Rule.SUM else len(parts)
    elif rule is not Rule.ROWS and not math.isclose(sum(n for _, n in pairs), count, rel_tol=1e-2):
        return None
    shares = (
        t.factor * t.value * s / size for (_, t), (s, _) in zip(parts, pairs, strict=True) if s
    )
    return [0.0, *shares] if size else None


def relative(got: Any, wanted: Any) -> float:
    return abs(got - wanted) / abs(wanted) if wanted else math.inf


def _wrong_values(whole: Trial, sliced: Trial, tolerance: Tolerance) -> dict[Any, float]:
    """How far off each scalar is, of those that are."""
    wrong = {}
    for name, value in whole.values.items():
        got, others = (
            sliced.values.get(name, 0.0),
            [r.values.get(name, value) for r in tolerance.reruns],
        )
        # Rounding grows with the size of the terms, however small their sum is.
        size = sum(abs(t.factor * t.value) for t in whole.slices[0][1].get(name, ()))
        if math.isfinite(abs(value) + size) and not tolerance.allows(
            value, [got, size, -size], others
        ):
            wrong[name] = relative(got, value)
    return wrong


def _gradient_error(whole: Trial, sliced: Trial, tolerance: Tolerance) -> tuple[float, bool]:
    """How far off the gradient is, and whether that is more than rounding and noise."""
    names = list(whole.grads | sliced.grads)
    if not names or not math.isfinite(abs(whole.values.get(LOSS, 0.0))):
        return 0.0, False

    def table(trial: Trial) -> torch.Tensor:
        zeros = torch.zeros_like(next(iter((whole.grads | sliced.grads).values())))
        return torch.stack([trial.grads.get(name, zeros) for name in names])

    wanted = table(whole)
    if not wanted.isfinite().all():
        return 0.0, False
    norms, errors = wanted.norm(dim=1), (table(sliced) - wanted).norm(dim=1).nan_to_num(math.inf)
    allowed = tolerance.gradient * (norms + _LEAST_GRADIENT * norms.max())
    if tolerance.reruns:
        noise = torch.stack([(table(one) - wanted).norm(dim=1) for one in tolerance.reruns]).amax(0)
        allowed += 4 * (noise + _LEAST_GRADIENT * noise.max())
    return float(errors.norm() / norms.norm()), bool((errors > allowed).any())


def differences(
    whole: Trial, other: Trial, errors: dict[Key, float], tolerance: Tolerance
) -> dict[Any, str]:
    """For each scalar that is off, words for how far. `errors` are those of single terms."""
    wrong = {key[0]: f"one of its terms is {percent(error)} off" for key, error in errors.items()}
    for name, error in _wrong_values(whole, other, tolerance).items():
        wrong[name] = f"its value is {percent(error)} off"
    error, matters = _gradient_error(whole, other, tolerance)
    if matters or (LOSS in wrong and error):
        also = f", and {wrong[LOSS]}" if LOSS in wrong else ""
        wrong[LOSS] = f"its gradient is {percent(error)} off{also}"
    for name, (change, slack) in whole.buffers.items():
        got, *others = (one.buffers.get(name, (None,))[0] for one in (other, *tolerance.reruns))
        if error := tolerance.tensor_error(change, got, others, slack):
            wrong.setdefault(LOSS, f"what it writes to the buffer {name!r} is {percent(error)} off")
    return wrong


def declared_differences(whole: Trial, other: Trial, tolerance: Tolerance) -> dict[Any, str]:
    """As `differences`, for the metrics that are no plain scalars."""
    wrong: dict[Any, str] = {}
    for name, parts in whole.declared.items():
        for path, wanted in parts.items():
            got, *others = (
                one.declared.get(name, {}).get(path) for one in (other, *tolerance.reruns)
            )
            if error := tolerance.tensor_error(wanted, got, others):
                wrong.setdefault(name, f"the metric {name!r}{path} is {percent(error)} off")
    return wrong


def curved_across_rows(plan: Plan, whole: Trial, sliced: Trial) -> set[Any]:
    """The scalars with a term that is not linear in a sum over rows, such as a root of a mean.

    On rows that are alike, or in half precision, its parts may add up within the tolerance.
    """
    [(_, terms)], (_, part) = keyed(plan, whole), keyed(plan, sliced)[0]
    return {
        key[0]
        for key, term in terms.items()
        if term.factor and key in part
        for ours, theirs in zip(term.curves, part[key].curves, strict=False)
        if all(a != b for a, b in zip(ours, theirs, strict=False))
    }


def percent(fraction: float) -> str:
    if not math.isfinite(fraction):
        return "far"
    return f"{100 * fraction:.{0 if fraction >= 0.1 else 2 if fraction >= 1e-4 else 6}f}%"


def normalising_no_rows(whole: Trial, other: Trial) -> list[str]:
    """The BatchNorm layers with an input that does not shrink with the rows, such as prototypes.

    Each rank's copy of it would count in the running variance.
    """
    return [name for name, sizes in whole.normalised.items() if other.normalised.get(name) == sizes]
