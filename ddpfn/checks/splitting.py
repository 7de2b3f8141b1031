"""Find the calls of modules that the plan Whole can split, by trying them on a few rows.

The loss is run on two numbers of rows, which shows the arguments and results that hold rows. The
outermost calls that have both are then split. If that changes a result, their children are tried.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from ddpfn.checks import fitting, linearity
from ddpfn.checks.audit import LARGEST_BATCH
from ddpfn.checks.auditor import MOST_ROWS
from ddpfn.checks.fitting import Tolerance
from ddpfn.checks.scratch import Scratch, Trial
from ddpfn.comm.group import Group
from ddpfn.gradients import split_calls, whole
from ddpfn.gradients.job import Job
from ddpfn.gradients.sample import sample
from ddpfn.gradients.split_calls import Splitter, kind_of, tensors_in
from ddpfn.loss.plan import CallKind, Cuts, Plan, Whole
from ddpfn.state.state import TrainState
from ddpfn.util import torch_private
from ddpfn.util.still import Still

Calls = Mapping[CallKind, Cuts]


class Found(NamedTuple):
    calls: Calls
    #: The names of the modules that were tried and must stay whole.
    barred: set[str]
    #: Its backward is not linear, so no call can be split, and no rank can take a part of the loss.
    clips: bool = False


def splittable(plan: Plan, job: Job, state: TrainState, scratch: Scratch) -> Found:
    """`plan` has a `Whole`, whose calls are found anew. A collective."""
    assert plan.whole is not None
    if plan.backward_is_linear is False:
        return Found({}, set(), clips=True)
    batch, rows, _ = whole.global_batch(plan.whole, job)
    search = functools.partial(_search, plan, job, scratch, batch, rows)
    found = scratch.on_some_ranks(job, state, [0], search)[0]
    return found or Found(plan.whole.calls, set())


def without_batchnorm(plan: Plan, model: nn.Module) -> Plan:
    """`plan`, which leaves whole every call that may reach a BatchNorm layer in training mode."""
    assert plan.whole is not None

    def normalises(name: str) -> bool:
        inside = model.get_submodule(name).modules()
        return any(isinstance(one, torch_private.BatchNorm) and one.training for one in inside)

    calls = {kind: cuts for kind, cuts in plan.whole.calls.items() if not normalises(kind[0])}
    return attrs.evolve(plan, whole=attrs.evolve(plan.whole, calls=calls))


class _Seen(NamedTuple):
    """One call of a module."""

    kind: CallKind
    #: The calls that it was made in.
    outer: tuple[CallKind, ...]
    inputs: dict[str, torch.Size]
    outputs: dict[str, torch.Size]
    samples: dict[str, Tensor]


def _search(plan: Plan, job: Job, scratch: Scratch, batch: Any, rows: int) -> Found | None:
    """None if the loss cannot be tried."""
    # Multiples of 4 and then of 12, for rows that come in groups. Some losses need the whole batch.
    few = max(4, min(job.cut.largest, MOST_ROWS) // 4 * 4)
    for size in sorted({min(rows, one) for one in (few, max(few, 24), LARGEST_BATCH)} - {0, 1}):
        with contextlib.suppress(Exception):
            cut = functools.partial(job.here.settings.rows.cut, batch, rows, 0)
            return _Search(plan, job, scratch, cut, size).calls()
    return None


class _Search:
    def __init__(
        self, plan: Plan, job: Job, scratch: Scratch, first: Callable[[int], Any], rows: int
    ) -> None:
        """`first` gives that many rows of the global batch."""
        self._plan, self._job, self._scratch = plan, job, scratch
        self._rows, self._still = [(first(rows), rows)], Still(alone=True)
        # A module without parameters does too little to be worth a gather.
        named = scratch.model.named_modules()
        self._modules = {n: m for n, m in named if next(m.parameters(), None) is not None}
        self._seen: list[_Seen] = []
        with self._recording(self._seen):
            self._wanted = self._run()
        self._tolerance = Tolerance.of(self._still.dtypes, job.here.run.device)
        self._reruns: list[list[_Seen]] = []
        on_fewer: list[_Seen] = []
        self._without_rows: list[str] = []
        # The loss may fail on these rows, after it has called the model.
        with contextlib.suppress(Exception), self._recording(on_fewer):
            fewer = scratch.run(plan, job, [(first(rows // 2), rows // 2)], self._still)
            self._without_rows = fitting.normalising_no_rows(self._wanted, fewer)
        self._cuts = _cuts(self._seen, on_fewer)

    def calls(self) -> Found:
        if self._has_begun_to_clip():
            return Found({}, set(), clips=True)
        # Each slice would write again, and only from its own rows.
        written = {*self._wanted.buffers, *self._scratch.writes.written}
        written |= {f"{layer}.running_var" for layer in self._without_rows}
        paths = (name.split(".") for name in written)
        barred = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
        while calls := self._outermost(barred):
            if not (culprits := self._culprits(calls)):
                break
            # The layers of a model are mostly alike, so one of each class is enough to try.
            kinds = {type(self._modules[name]) for name in culprits} - {nn.Sequential}
            barred |= culprits | {n for n, module in self._modules.items() if type(module) in kinds}
        return Found(calls, barred)

    def _has_begun_to_clip(self) -> bool:
        """The audit that chose this plan has tried the loss in the form that it had then."""
        form, device = self._plan.evidence.form, self._job.here.run.device
        if not (form and self._wanted.grads) or self._wanted.form <= form:
            return False
        run = functools.partial(self._run, None)
        return linearity.linear_in(run, self._scratch, self._still, device) is None

    def _outermost(self, barred: set[str]) -> Calls:
        allowed = {kind: cuts for kind, cuts in self._cuts.items() if kind[0] not in barred}
        inside_none = (one.kind for one in self._seen if allowed.keys().isdisjoint(one.outer))
        return {kind: allowed[kind] for kind in inside_none if kind in allowed}

    def _culprits(self, calls: Calls) -> set[str]:
        """The modules to blame, if splitting these calls changes anything."""
        names = {name for name, _ in calls}
        splitter = Splitter(Whole("", calls), Group(), _uneven, self._job.cut.most > 1)
        seen: list[_Seen] = []
        splitter.watch = lambda kind, result: seen.append(_seen(kind, (), {}, result))
        try:
            got = self._run(splitter)
        except Exception:
            blamed = splitter.inside
        else:
            if splitter.differentiated:
                return splitter.differentiated
            if not self._reruns and (self._first_off(seen) is not None or self._differs(got)):
                self._tolerance = self._tolerance.with_noise(self._rerun)
            if (blamed := self._first_off(seen)) is None and not self._differs(got):
                return set()
        if blamed is not None:
            return {blamed}
        half = set(sorted(names)[: len(names) // 2])
        for part in (half, names - half) if half else ():
            if found := self._culprits({k: cuts for k, cuts in calls.items() if k[0] in part}):
                return found
        return names

    def _first_off(self, seen: list[_Seen]) -> str | None:
        """The first module whose joined result is off."""
        wanted, *others = map(_samples, (self._seen, *self._reruns))
        for at, value in _samples(seen).items():
            noisy = [one[at] for one in others if at in one]
            if at in wanted and self._tolerance.tensor_error(wanted[at], value, noisy):
                return at[0][0]
        return None

    def _differs(self, got: Trial) -> bool:
        plain = fitting.differences(self._wanted, got, {}, self._tolerance)
        return bool(plain or fitting.declared_differences(self._wanted, got, self._tolerance))

    def _rerun(self, nudge: int) -> Trial:
        self._reruns.append(seen := list[_Seen]())
        with self._recording(seen):
            return self._run(nudge=nudge)

    def _run(self, splitter: Splitter | None = None, nudge: int = 0, scale: float = 1) -> Trial:
        splitter = splitter or Splitter(Whole(""), Group(), _uneven, recomputes=False)
        return self._scratch.run(
            self._plan, self._job, self._rows, self._still, nudge, splitter, scale=scale
        )

    @contextlib.contextmanager
    def _recording(self, seen: list[_Seen]) -> Iterator[None]:
        outer: list[CallKind] = []

        def around(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            inputs = {path: t.shape for path, t in tensors_in((args, kwargs)).items()}
            outer.append(kind_of(name, (args, kwargs)))
            try:
                result = forward(*args, **kwargs)
            finally:
                kind = outer.pop()
            seen.append(_seen(kind, tuple(outer), inputs, result))
            return result

        with split_calls.replacing_forwards(self._modules, around):
            yield


def _uneven(rows: int) -> list[tuple[int, int]]:
    middle = max(1, rows // 4)
    return [(0, middle), (middle, rows)]


def _seen(kind: CallKind, outer: Any, inputs: dict[str, torch.Size], result: Any) -> _Seen:
    outputs = tensors_in(result)
    with torch_private.outside_transforms():
        samples = {path: sample(tensor) for path, tensor in outputs.items() if _is_dense(tensor)}
    return _Seen(kind, outer, inputs, {path: outputs[path].shape for path in samples}, samples)


def _is_dense(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return plain and not torch_private.is_transformed(tensor)


def _by_kind(seen: list[_Seen]) -> dict[CallKind, list[_Seen]]:
    found = collections.defaultdict(list)
    for one in seen:
        found[one.kind].append(one)
    return found


def _samples(seen: list[_Seen]) -> dict[tuple[CallKind, int, str], Tensor]:
    """By the kind of call, its number among those of that kind, and the path. In order."""
    numbers, found = collections.Counter[CallKind](), dict[Any, Tensor]()
    for one in seen:
        found |= {(one.kind, numbers[one.kind], path): t for path, t in one.samples.items()}
        numbers[one.kind] += 1
    return found


def _cuts(on_more: list[_Seen], on_fewer: list[_Seen]) -> dict[CallKind, Cuts]:
    """For each kind of call whose arguments and results have grown with the rows, and alike."""
    found, others = {}, _by_kind(on_fewer)
    for kind, calls in _by_kind(on_more).items():
        each = [_cuts_of(a, b) for a, b in zip(calls, others[kind], strict=False)]
        if each and each[0] is not None and all(cuts == each[0] for cuts in each):
            found[kind] = each[0]
    return found


def _cuts_of(more: _Seen, fewer: _Seen) -> Cuts | None:
    inputs, outputs = _grown(more.inputs, fewer.inputs), _grown(more.outputs, fewer.outputs)
    if not (inputs and outputs):
        return None
    constants = frozenset(more.outputs.keys() - outputs.keys())
    # A result of one size that depends on the rows is a function of them all, such as a loss.
    same = all(more.samples[path].equal(fewer.samples[path]) for path in constants)
    return Cuts(inputs, outputs, constants) if same else None


def _grown(more: dict[str, torch.Size], fewer: dict[str, torch.Size]) -> dict[str, int] | None:
    """The one dimension that has grown, by path. None if some tensor has changed in another way."""
    if {path: len(s) for path, s in more.items()} != {path: len(s) for path, s in fewer.items()}:
        return None
    dims = {
        path: [dim for dim, size in enumerate(shape) if size != fewer[path][dim]]
        for path, shape in more.items()
    }
    if any(len(found) > 1 for found in dims.values()):
        return None
    return {path: found[0] for path, found in dims.items() if found}
