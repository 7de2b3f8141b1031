"""`Plan`: how one loss function is run on a batch that is split.

A plan is frozen, and equal on every rank. `gradients/run.py` carries one out, and never changes it.
`checks/learning.py` makes a new one from what an audit or a pass has shown.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ddpfn.loss.rules import Key, Rule
from ddpfn.loss.terms import Site, Term, merged

#: In a key, the number of the one term that stands for all those of a loop over rows.
_LOOP = -1
#: A scalar's name, and a place in the code that makes terms of it.
Place = tuple[Any, Site]
#: A module's name, and the layout of a call's arguments.
CallKind = tuple[str, frozenset[Any]]


@attrs.frozen
class Cuts:
    """How to split one kind of call of a module. Tensors go by their paths."""

    #: The arguments that are cut and the results that are joined, each with its rows' dimension.
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    #: The results that are the same for any rows.
    constants: frozenset[str]


@attrs.frozen
class Whole:
    """Every rank runs the loss on the global batch. Only these calls are split among them."""

    #: Why no cheaper plan is exact.
    reason: str
    calls: Mapping[CallKind, Cuts] = attrs.Factory(dict)


@attrs.frozen
class Evidence:
    """What a run has seen of a loss so far. It decides the next plan, and no pass reads it."""

    #: For each term, the rules that have fitted it in every audit.
    fits: Mapping[Key, frozenset[Rule]] = attrs.Factory(dict)
    #: The terms that an audit has seen other than zero. Zeros fit any rule.
    proven: frozenset[Key] = frozenset()
    #: The terms that have gone into the update of a split step.
    applied: frozenset[Key] = frozenset()
    #: Sets of terms that one call has made together, and so are not each other's alternatives.
    together: frozenset[frozenset[Key]] = frozenset()
    #: For each mean over targets, the steps that looked as if it counts their padding.
    unmasked_steps: Mapping[Key, float] = attrs.Factory(dict)
    #: What the loss has been seen to do, at the steps that were audited: see `Note.form`.
    form: frozenset[int] = frozenset()
    #: For each term, the audits that it has had out of turn, for being first not zero.
    extra_audits: Mapping[Key, int] = attrs.Factory(dict)
    #: The parameters whose gradients an audit has seen grow in proportion to the loss.
    linear_in: frozenset[str] = frozenset()
    #: Why no audit could be made.
    obstacle: str | None = None
    #: For each scalar that this plan does not make exact, the reason.
    inexact: Mapping[Any, str] = attrs.Factory(dict)
    #: For each scalar that could not be checked, the reason.
    unchecked: Mapping[Any, str] = attrs.Factory(dict)


@attrs.frozen
class Plan:
    #: The shapes of the model's parameters. A sum of that shape is taken for a penalty.
    parameter_shapes: frozenset[tuple[int, ...]]

    # How the batch is split. With none of these, each rank collates its own rows, and cuts those.

    #: The plan Dealt: where the sampler has sorted the rows by length, its slices are run.
    deals: bool = True
    #: Under that plan, the metrics that only tell of a slice's shape, and so have no order to keep.
    shape_metrics: frozenset[Any] = frozenset()
    #: The plan In order: the global batch must be collated whole, and then cut.
    in_order: bool = False
    whole: Whole | None = None

    # How terms are told apart and weighted.

    #: The rule of each term that has been met. Any other gets `rule_for`'s guess.
    rules: Mapping[Key, Rule] = attrs.Factory(dict)
    #: For a place with several terms: whether it has as many on any rows, as a loop over layers
    #: does and a loop over rows does not.
    has_fixed_term_count: Mapping[Place, bool] = attrs.Factory(dict)
    #: The terms that an audit has seen divided by a count of targets, and not by a length.
    over_targets: frozenset[Key] = frozenset()
    #: Compiled code does not show where a term was made, so sites are only function names.
    compiled: bool = False

    #: Whether backward may start from a guess at the count, or None until an audit has found out.
    #: If it is False, even slices must know the true one: see `checks/linearity.py`.
    backward_is_linear: bool | None = None

    # What a pass must do beyond the least.

    #: Trace every call, since the loss is not always the one mean that `Shortcut` can read.
    always_traces: bool = False
    #: The terms that audits have seen only as zero. A pass notes when one is not.
    dormant: frozenset[Key] = frozenset()
    #: Wait for the device in each slice, since the backward of one that counts nothing gives NaN.
    reads_counts_before_backward: bool = False
    #: Run all slices once beforehand, to learn the counts and the results of collectives.
    rehearses: bool = False
    #: Run the same number of slices on every rank, since the loss calls torch.distributed.
    lockstep: bool = False
    #: Call the loss even on a rank without rows, since it changes an object that it has captured.
    runs_on_every_rank: bool = False
    #: Rows come in groups of this many, such as pairs, which a slice must not cut apart.
    group_size: int = 1
    #: The buffers that a forward writes to. Each slice gets them as they were before the step.
    written_buffers: frozenset[str] = frozenset()

    evidence: Evidence = attrs.field(factory=Evidence, eq=False)

    def by_place(self, name: Any, terms: list[Term]) -> dict[Place, list[Term]]:
        found: dict[Place, list[Term]] = {}
        for term in terms:
            site = (term.site[0], None) if self.compiled else term.site
            found.setdefault((name, site), []).append(term)
        return found

    def keyed(self, name: Any, terms: list[Term]) -> Iterator[tuple[Key, Term]]:
        """The terms of the scalar `name`, each with a key that is the same on every slice."""
        for place, group in self.by_place(name, terms).items():
            if not self.has_fixed_term_count.get(place, len(group) == 1):
                yield (*place, _LOOP), merged(group)
                continue
            for number, term in enumerate(group):
                key = (*place, number)
                if term.may_count is not None and key in self.over_targets:
                    term = attrs.evolve(term, counted=term.may_count, floor=term.divisor)
                yield key, term

    def rule_for(self, key: Key, term: Term) -> Rule:
        """The term's rule, or for a new one, the rule that its trace suggests."""
        if known := self.rules.get(key):
            return known
        if term.length is not None or (term.reduction and term.divisor is not None):
            return Rule.COUNT
        of_rows = term.reduction == "sum" and term.shape not in self.parameter_shapes
        return Rule.SUM if of_rows else Rule.ROWS
