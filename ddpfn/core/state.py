"""`TrainState`: a frozen snapshot of a model, its optimizer and its scheduler."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import attrs
import torch
from torch import Tensor, nn

from ddpfn.core import context, optim
from ddpfn.core.replica import Replica, replica_for
from ddpfn.core.template import Template
from ddpfn.util import checks, dtensor, tree

FIELDS = ("params", "buffers", "opt_state", "step", "extras", "seed", "loss_scale")


class _Lease:
    """Shared by the states that hold the same tensors, so that a donation ends them all."""

    spent = False


@attrs.frozen(eq=False, repr=False, kw_only=True)
class TrainState(tree.Leaf):
    """Everything that training changes. Build one with `create`.

    Attributes:
        step: The number of updates so far.
        extras: Your own data, such as an EMA. It is saved and checked with the rest.
        seed: With the step and the rank, it fixes the random numbers that a step draws.
        loss_scale: Under float16 autocast, the loss scale and the updates since it changed.

    Examples:
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> state = TrainState.create(model, torch.optim.SGD(model.parameters(), lr=0.5))
        >>> new = state.apply_gradients({"weight": torch.ones(1, 1)})
        >>> new.step, round(float(state.params["weight"] - new.params["weight"]), 4)
        (1, 0.5)
    """

    _params: dict[str, Tensor]
    _buffers: dict[str, Tensor]
    _opt_state: optim.OptState | None
    step: int = 0
    extras: Any = attrs.Factory(dict)
    seed: int = 0
    loss_scale: tuple[float, int] | None = None
    _template: Template
    _lease: _Lease = attrs.Factory(_Lease)
    # A run made these tensors and no one else holds them, so an update may overwrite them.
    _owned: bool = False
    # Each rank holds only some parameters' optimizer slots.
    _partial: bool = False

    @classmethod
    def create(
        cls,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
        *,
        seed: int = 0,
    ) -> Self:
        """Snapshot ordinary torch objects, which ddpfn never touches again.

        Parameter groups, tied and frozen weights and each layer's train or eval mode are kept.
        `seed`, not `torch.manual_seed`, decides dropout and whatever else a step draws.
        """
        seed = checks.whole("TrainState.create", "seed", seed, least=0)
        template = Template(model, optimizer, scheduler)
        params = {name: p.detach().clone() for name, p in model.named_parameters()}
        buffers = {name: b.detach().clone() for name, b in model.named_buffers()}
        saved = None
        if optimizer is not None:
            names = {id(p): name for name, p in model.named_parameters()}
            live = optim.read(optimizer, optimizer, optim.schedulers(scheduler), names)
            saved = optim.copied(live, params, None)
        return cls(params=params, buffers=buffers, opt_state=saved, seed=seed, template=template)

    def _check_not_donated(self) -> None:
        if self._lease.spent:
            raise RuntimeError(
                f"The state of step {self.step} was donated: with_donation() let the next update "
                "overwrite it. Use the state that apply_gradients returned, clone what you need "
                "before the update, or remove with_donation()."
            )

    @property
    def params(self) -> dict[str, Tensor]:
        """All parameters, by the bare model's names. Tied weights have their first name."""
        self._check_not_donated()
        return self._params

    @property
    def buffers(self) -> dict[str, Tensor]:
        """All buffers, by the bare model's names."""
        self._check_not_donated()
        return self._buffers

    @property
    def opt_state(self) -> optim.OptState | None:
        """The optimizer's `"slots"` by parameter name, and its `"groups"` of hyperparameters."""
        self._check_not_donated()
        return self._opt_state

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed. It shares the others' tensors."""
        self._check_not_donated()
        if unknown := sorted(fields.keys() - set(FIELDS)):
            raise TypeError(
                f"TrainState.replace: there is no field {unknown[0]!r}; the fields are "
                f"{', '.join(FIELDS)}. Keep your own data in extras."
            )
        for name, old in (("params", self._params), ("buffers", self._buffers)):
            if name in fields:
                _check_like(f"TrainState.replace: {name}", fields[name], old, complete=True)
                new, donating = fields[name], bool(context.current().get("with_donation"))
                fields[name] = {key: _kept(new[key], t, donating) for key, t in old.items()}
        owned = self._owned and not fields.keys() & {"params", "opt_state"}
        if owned and "extras" in fields:
            owned = _memory(fields["extras"]).isdisjoint(_memory((self._params, self._opt_state)))
        return attrs.evolve(self, **fields, owned=owned)

    def apply_gradients(self, grads: Mapping[str, Tensor]) -> "TrainState":
        """The state after one step of the optimizer, then one of the scheduler.

        A parameter that is absent from `grads` does not move.
        """
        here = context.current()
        replica = self._replica(here, "apply_gradients")
        return adopted(self, replica)._updated(grads, here, replica)

    def _updated(
        self, grads: Mapping[str, Tensor], here: context.Scope, replica: Replica
    ) -> "TrainState":
        assert self._opt_state is not None
        trainable = {name: self._params[name] for name in replica.trainable}
        _check_like("apply_gradients: grads", grads, trainable, complete=False)
        here.run.used.add("update")
        if observer := here.get("observer"):
            grads = observer(grads)
        if here.get("with_skip_nonfinite") and not dtensor.all_finite(grads.values()):
            assert here.call is not None
            here.call.skipped = True
            return self
        donating = here.run.active and (here.run.exclusive or bool(here.get("with_donation")))
        in_place = donating and self._owned
        self._lease.spent = in_place
        schedule = not (self._template.needs_metric or here.get("with_schedule"))
        params, saved = replica.update(self._params, self._opt_state, grads, in_place, schedule)
        # Spelled out, since attrs.evolve is a measurable part of a small step.
        return type(self)(
            params=params,
            buffers=self._buffers,
            opt_state=saved,
            step=self.step + 1,
            extras=self.extras,
            seed=self.seed,
            loss_scale=self.loss_scale,
            template=self._template,
            owned=donating,
            partial=replica.partitions_slots,
        )

    def step_scheduler(self, metric: float | None = None) -> Self:
        """The state after one step of the scheduler alone. See `with_schedule`."""
        replica = self._replica(context.current(), "step_scheduler")
        if not self._template.schedulers or self._opt_state is None:
            raise ValueError("step_scheduler: no scheduler was given to TrainState.create.")
        if self._template.needs_metric and metric is None:
            raise ValueError(
                'ReduceLROnPlateau needs a metric. Name one, as in with_schedule("val_loss").'
            )
        args = [metric] if self._template.needs_metric and metric is not None else []
        saved = replica.step_scheduler(self._opt_state, *args)
        return attrs.evolve(self, opt_state=saved, partial=replica.partitions_slots)

    def _replica(self, here: context.Scope, where: str) -> Replica:
        if self.opt_state is None:
            raise ValueError(
                f"{where}: this state has no optimizer. Pass one to TrainState.create."
            )
        if here.slice is not None:
            raise RuntimeError(f"{where}: call it in the step, not inside a loss function.")
        return replica_for(self._template, here.run)

    def to_module(self) -> Any:
        """A new, plain module of your class, with its own copy of these weights."""
        model, _, _ = self._template.build()
        for name, param in model.named_parameters():
            param.data = dtensor.whole(self.params[name]).clone()
        for name, buffer in model.named_buffers():
            buffer.data = self.buffers[name].clone()
        return model

    def __repr__(self) -> str:
        optimizer = getattr(self._template.optimizer_class, "__name__", None)
        donated = ", donated" if self._lease.spent else ""
        return f"TrainState({self._template.name}, {optimizer}, step={self.step}{donated})"


def _kept(new: Tensor, old: Tensor, donating: bool) -> Tensor:
    """A copy if `new` has gaps that an optimizer cannot write to, or may be donated elsewhere."""
    if new is old:
        return old
    shareable = not donating and (new.is_sparse or new.is_contiguous())
    return new.detach() if shareable else new.detach().clone()


def _memory(values: Any) -> set[int]:
    tensors = (dtensor.local(t) for _, t in tree.leaves(opened(values)) if isinstance(t, Tensor))
    return {t.untyped_storage().data_ptr() for t in tensors if not t.is_sparse}


def _check_like(what: str, given: Any, known: Mapping[str, Tensor], complete: bool) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by name, got {type(given).__name__}.")
    if complete and (missing := known.keys() - given.keys()):
        raise ValueError(f"{what} lacks {min(missing)!r}. Give all of them: {{**old, **new}}.")
    for name, tensor in given.items():
        if name not in known:
            raise ValueError(
                f"{what} has {name!r}, which is unknown, frozen or the second name of a tied "
                f"weight. The names are {', '.join(list(known)[:5])}{', ...' * (len(known) > 5)}."
            )
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{what}[{name!r}] must be a tensor, got {type(tensor).__name__}.")
        if tensor.shape != known[name].shape:
            raise ValueError(
                f"{what}[{name!r}] has shape {tuple(tensor.shape)}, not {tuple(known[name].shape)}."
            )


def template_of(state: TrainState) -> Template:
    return state._template


def fields_of(state: TrainState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in FIELDS}


def evolved(state: TrainState, **fields: Any) -> TrainState:
    """`replace` without its checks, for values that ddpfn made."""
    return attrs.evolve(state, **fields)


def states_in(value: Any) -> list[TrainState]:
    if isinstance(value, TrainState):
        return [value]
    return [leaf for _, leaf in tree.leaves(value) if isinstance(leaf, TrainState)]


def map_states(fn: Callable[[TrainState], Any], value: Any) -> Any:
    return tree.map_leaves(lambda v: fn(v) if isinstance(v, TrainState) else v, value)


def opened(value: Any) -> Any:
    """`value` with each `TrainState` as a dict of its fields, so that a walk sees them."""
    return map_states(lambda state: opened(fields_of(state)), value)


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Map every tensor, those inside states too. `fn` may be a collective."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, TrainState):
            fields = map_tensors(fn, fields_of(leaf))
            return attrs.evolve(leaf, **fields, lease=_Lease(), owned=False)
        return fn(leaf) if isinstance(leaf, Tensor) else leaf

    return in_one_order(visit, value)


def private_copy(value: Any, device: torch.device | None = None) -> Any:
    """A copy on `device` that shares no tensor with `value`, so a run may update it in place."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        if not isinstance(leaf, TrainState):
            return leaf
        fields = private_copy({**fields_of(leaf), "opt_state": None}, device)
        if leaf.opt_state is not None:
            fields["opt_state"] = optim.copied(leaf.opt_state, fields["params"], device)
        return attrs.evolve(leaf, **fields, lease=_Lease(), owned=True)

    return tree.map_leaves(visit, value)


def disowned(value: Any) -> Any:
    """`value` made safe to keep: the next update will copy it rather than overwrite it."""
    return map_states(lambda state: attrs.evolve(state, owned=False), value)


def snapshot(value: Any) -> Any:
    """A copy that later changes to `value` do not reach. States are frozen, and so are shared."""
    return tree.map_leaves(lambda v: v if isinstance(v, TrainState) else copy.deepcopy(v), value)


def replicated_leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves that every rank should hold alike, with paths such as `state.params['bias']`."""
    for at, leaf in tree.leaves(value, path):
        if isinstance(leaf, TrainState):
            for name, field in fields_of(leaf).items():
                if name == "opt_state" and leaf._partial:
                    field = {**field, "slots": {}}
                yield from replicated_leaves(field, f"{at}.{name}")
        elif not dtensor.is_sharded(leaf):
            yield at, leaf


def in_one_order(fn: Callable[[Any], Any], value: Any) -> Any:
    """Map the leaves in the order of their paths, which is the same on every rank.

    Ranks may have built their dicts in different orders, so a collective needs this one.
    """
    leaves = list(tree.leaves(value))
    order = sorted(range(len(leaves)), key=lambda index: leaves[index][0])
    mapped = {index: fn(leaves[index][1]) for index in order}
    results = (mapped[index] for index in range(len(leaves)))
    return tree.map_leaves(lambda _: next(results), value)


def with_all_slots(value: Any, run: context.Run, lend: Callable[[Tensor], Any]) -> Any:
    """Fill in the optimizer slots that other ranks hold, as `lend` passes them. A collective."""

    def visit(state: Any) -> Any:
        if not isinstance(state, TrainState) or not state._partial or state.opt_state is None:
            return state
        own = tree.map_tensors(lend, state.opt_state["slots"])
        parts = run.group.gather_objects("the optimizer's partitions", own)
        found = {name: slots for part in parts for name, slots in part.items()}
        slots = {name: found[name] for name in state.params if name in found}
        return attrs.evolve(state, opt_state={**state.opt_state, "slots": slots}, partial=False)

    return in_one_order(visit, value)


def adopted(state: TrainState, replica: Replica) -> TrainState:
    """`state` with its tensors sharded as the replica's parameters are."""
    like = replica.params
    if not replica.pinned or not any(
        dtensor.is_sharded(like[name]) and not dtensor.is_sharded(tensor)
        for name, tensor in state.params.items()
    ):
        return state

    def spread(node: Any, param: Any = None) -> Any:
        # By name, so that an EMA in extras stays compatible with the parameters.
        pairs = tree.children(node)
        if pairs is None:
            return dtensor.spread_like(param, node)
        return tree.rebuild(node, [(k, spread(child, like.get(k, param))) for k, child in pairs])

    fields = spread({"params": state.params, "opt_state": state.opt_state, "extras": state.extras})
    return attrs.evolve(state, **fields)
