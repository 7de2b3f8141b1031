"""`TrainState`: a frozen snapshot of a model, its optimizer and its scheduler."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpfn import metrics
from ddpfn.core import context
from ddpfn.core.settings import Update
from ddpfn.state import filling, optim
from ddpfn.state.copying import tensors_of
from ddpfn.state.replica import Replica, replica_for
from ddpfn.state.template import Template
from ddpfn.state.update import Lease, updated
from ddpfn.util import arguments, devices, dtensor, rng, subclasses, torch_private, tree, unread

FIELDS = ("params", "buffers", "opt_state", "step", "extras", "seed", "loss_scale")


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
    _lease: Lease = attrs.Factory(Lease)
    # Each rank holds only some parameters' optimizer slots.
    _partial: bool = False

    @classmethod
    def create(
        cls,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        scheduler: Any = None,
        *,
        seed: int = 0,
        weights: str | os.PathLike[str] | None = None,
        init: Callable[[nn.Module], object] | None = None,
    ) -> Self:
        """Snapshot ordinary torch objects, which ddpfn never touches again.

        Parameter groups, tied and frozen weights, each tensor's class and attributes, and each
        layer's train or eval mode are kept. Inside `on_ranks`, every rank must make the call, and
        gets rank 0's weights.

        Args:
            optimizer: One, or a list in which each has parameters of its own. An update steps
                those of the list that it has a gradient for.
            scheduler: One, or a list. Each steps when its optimizer does.
            seed: It, not `torch.manual_seed`, decides dropout and whatever else a step draws.
            weights: A safetensors file, or a folder of them, to take the model's values from. Each
                tensor is read when a rank needs it, so the model may be on the meta device. A
                transformers model gets what `from_pretrained` would give.
            init: A function as for `model.apply`, for the meta tensors that `weights` lacks.
        """
        seed = arguments.whole("TrainState.create", "seed", seed, least=0)
        optimizers, schedulers = optim.listed(optimizer), optim.listed(scheduler)
        template = Template(model, optimizers, schedulers)
        tensors, later = tensors_of(model), filling.filled(model, weights, init, seed)
        # The snapshot of a model on one device stays on the host, where a run wants it anyway.
        home, *others = {t.device for t in tensors.values() if not t.is_meta} or {devices.CPU}
        rest = None if others else devices.CPU
        copies = later | {
            n: unread.copy(t.detach(), rest) for n, t in tensors.items() if n not in later
        }
        params = {name: copies[name] for name, _ in model.named_parameters()}
        buffers = {name: copies[name] for name, _ in model.named_buffers()}
        saved = None
        if optimizers:
            names = {id(p): name for name, p in model.named_parameters()}
            live = optim.read(optimizers, optimizers, optim.chain_of(schedulers), names)
            saved = optim.copied(live, params, rest) | (
                {"mode": None} if template.has_modes else {}
            )
        waits = later or (home != devices.CPU and not others)
        state = cls(
            params=params,
            buffers=buffers,
            opt_state=saved,
            seed=seed,
            template=template,
            lease=Lease(bound_for=home if waits else None),
        )
        loop = context.current().loop
        return state if loop is None else loop.created(state, [model, *optimizers])

    def _make_readable(self) -> None:
        self._check_not_donated()
        if (finish := self._lease.finish) is not None:
            finish()
        if (device := self._lease.bound_for) is not None:
            for table in (self._params, self._buffers):
                table.update({name: unread.copy(t, device) for name, t in table.items()})
            if self._opt_state is not None:
                self._opt_state.update(optim.copied(self._opt_state, self._params, device))
            self._lease.bound_for = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._lease.bound_for or self._lease.finish:  # A stored state must stand alone.
            self._make_readable()
        is_a_part = self._partial or any(map(dtensor.is_sharded, self._params.values()))
        if is_a_part and context.current().loop is not None:
            raise RuntimeError(
                "A wrapper has sharded this state, so a copy would have only this rank's part. "
                "Return it from the function of on_ranks, which makes it whole, and save it then. "
                "Or use run_distributed and with_checkpoints."
            )
        self._lease.weights_were_read = self._lease.was_opened = True
        return object.__reduce_ex__(self, protocol)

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
        self._make_readable()
        self._lease.weights_were_read = self._lease.was_opened = True
        return self._params

    @property
    def buffers(self) -> dict[str, Tensor]:
        """All buffers, by the bare model's names."""
        self._make_readable()
        return self._buffers

    @property
    def opt_state(self) -> optim.OptState | None:
        """The optimizer's `"slots"` by parameter name, and its `"groups"` of hyperparameters."""
        self._make_readable()
        self._lease.was_opened = True
        return self._opt_state

    def replace(self, **fields: Any) -> Self:
        """A copy with these fields changed. It shares the others' tensors."""
        self._check_not_donated()
        if unknown := sorted(fields.keys() - set(FIELDS)):
            raise TypeError(
                f"TrainState.replace: there is no field {unknown[0]!r}; the fields are "
                f"{', '.join(FIELDS)}. Keep your own data in extras."
            )
        if fields.keys() & {"params", "buffers", "opt_state"}:
            self._make_readable()
        for name, old in (("params", self._params), ("buffers", self._buffers)):
            if name in fields:
                _check_like(f"TrainState.replace: {name}", fields[name], old, complete=True)
                new, donating = fields[name], context.current().settings.donation
                fields[name] = {key: _kept(new[key], t, donating) for key, t in old.items()}
        aliased = "extras" in fields and not _memory(fields["extras"]).isdisjoint(_memory(self))
        if aliased or fields.keys() & {"params", "opt_state"}:
            self._lease.expose()
        return attrs.evolve(self, **fields)

    def with_hyperparameters(
        self, *, group: int | None = None, like: Any = None, **options: Any
    ) -> Self:
        """A copy whose optimizer has these options, such as `lr`. It shares this one's tensors.

        Args:
            group: The number of a parameter group, counted through all the optimizers. By default
                each option is set in every group that has it.
            like: Your own optimizer, or the list of them. Each group first takes all the options
                that it has there, so a scheduler of your own can set them.

        Examples:
            >>> state.with_hyperparameters(lr=0.5).opt_state["groups"][0]["lr"]
            0.5
        """
        self._make_readable()
        if (saved := self._opt_state) is None:
            raise ValueError("with_hyperparameters: this state has no optimizer.")
        groups = saved["groups"] if like is None else optim.options_of(like, saved["groups"])
        groups = optim.with_options(groups, options, group)
        return attrs.evolve(self, opt_state=saved | {"groups": groups})

    def apply_gradients(self, grads: Mapping[str, Tensor]) -> "TrainState":
        """The state after one step of the optimizer, then one of the scheduler.

        A parameter that is absent from `grads` does not move.
        """
        here = context.current()
        if here.loop is not None:
            return here.loop.updated(self, lambda state: state.apply_gradients(grads))
        replica = self._replica(here, "apply_gradients")
        here.note("update")
        wraps = here.settings.update_wraps
        if here.updating or not wraps:
            return self._updated(grads, replica, here)
        update = here.run.kept.get(_Wrapped, wraps, lambda: _Wrapped(wraps)).update
        with context.Context(here.settings, here.run, here.call, updating=True):
            state, values = metrics.unpack(update(self, grads), "An update")
        if not isinstance(state, TrainState):
            raise TypeError(
                f"with_update: an update returned a {type(state).__name__} as its state."
            )
        here.call.ledger.hold(values)
        return state

    def _updated(
        self, grads: Mapping[str, Tensor], replica: Replica, here: context.Context
    ) -> "TrainState":
        old, settings = adopted(in_mode(self, "train"), replica), here.settings
        before = old._opt_state
        assert before is not None
        if not here.call.is_built_in:  # Otherwise they are straight from `grad`.
            trainable = {name: old._params[name] for name in replica.trainable}
            _check_like("apply_gradients: grads", grads, trainable, complete=False)
        if settings.spy is not None:
            grads = settings.spy(grads)
        with _drawing_alike(old, replica, here):
            params, saved, lease = updated(replica, old._params, before, old._lease, grads, here)
        # Spelled out, since attrs.evolve is a measurable part of a small step.
        return type(old)(
            params=params,
            buffers=old._buffers,
            opt_state=saved,
            step=old.step + 1,
            extras=old.extras,
            seed=old.seed,
            loss_scale=old.loss_scale,
            template=old._template,
            lease=lease,
            partial=replica.stepper.partitions_slots,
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
        saved = self._opt_state | replica.stepper.scheduled(
            self._opt_state, replica.optimizers, *args
        )
        return attrs.evolve(self, opt_state=saved, partial=replica.stepper.partitions_slots)

    def _replica(self, here: context.Context, where: str) -> Replica:
        self._make_readable()
        if self._opt_state is None:
            raise ValueError(
                f"{where}: this state has no optimizer. Pass one to TrainState.create."
            )
        if here.slice is not None:
            raise RuntimeError(f"{where}: call it in the step, not inside a loss function.")
        return replica_for(self._template, here.run)

    def to_module(self) -> Any:
        """A new, plain module of your class, with its own copy of these weights.

        Under an optimizer with an `eval()`, such as schedulefree's, they are those for evaluation.
        """
        here = context.current()
        if here.loop is not None and any(map(dtensor.is_sharded, self.params.values())):
            here.run.world.confirm("to_module() of a sharded state")  # torch's gather would hang.
        (model, _, _), params = self._template.build(), in_mode(self, "eval").params
        for name, param in model.named_parameters():
            subclasses.point(param, unread.copy(dtensor.whole(params[name]), None))
        for name, buffer in model.named_buffers():
            subclasses.point(buffer, unread.copy(self.buffers[name], None))
        return model

    def __repr__(self) -> str:
        optimizer = self._template.optimizer_names
        donated = ", donated" if self._lease.spent else ""
        return f"TrainState({self._template.name}, {optimizer}, step={self.step}{donated})"


class _Wrapped:
    """The optimizer's update inside the wraps of `with_update`, which are applied once a run."""

    def __init__(self, wraps: tuple[Callable[[Update], Update], ...]) -> None:
        self.update: Update = arguments.wrapped(
            "with_update", wraps, lambda state, grads: (state.apply_gradients(grads), {})
        )


def _drawing_alike(
    state: TrainState, replica: Replica, here: context.Context
) -> contextlib.AbstractContextManager[Any]:
    """An optimizer that rounds at random must draw alike on all ranks that update a weight."""
    stepper = replica.stepper
    if stepper.is_plain or not here.run.active or replica.wrapper_owns_params or stepper.owners:
        return contextlib.nullcontext()
    return rng.seeded("update", state.seed, here.call.clock, state.step, state._template.name)


def _kept(new: Tensor, old: Tensor, donating: bool) -> Tensor:
    """A copy if `new` is not contiguous, or if another state may donate it to an update."""
    if new is old:
        return old
    shareable = not donating and (new.is_sparse or new.is_contiguous())
    return new.detach() if shareable else new.detach().clone()


def _memory(value: Any) -> set[int]:
    """The addresses of the tensors in `value` that an update could overwrite."""
    found = set()
    for _, leaf in tree.leaves(value):
        if isinstance(leaf, TrainState):
            found |= _memory((leaf._params, leaf._opt_state))
        elif isinstance(leaf, Tensor) and not leaf.is_sparse:
            found.add(torch_private.memory_of(dtensor.local(leaf)))
    return found


def _check_like(what: str, given: Any, known: Mapping[str, Tensor], complete: bool) -> None:
    if type(given) is not dict and not isinstance(given, Mapping):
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


def in_mode(state: TrainState, mode: str) -> TrainState:
    """`state` after its optimizer's `train()` or `eval()`, if it has those."""
    if not state._template.has_modes or (saved := state.opt_state) is None:
        return state
    if saved.get("mode", "train") == mode:
        return state
    params, saved = optim.switched(saved, state.params, state._template.build(), mode)
    return attrs.evolve(state, params=params, opt_state=saved, lease=Lease())


def adopted(state: TrainState, replica: Replica) -> TrainState:
    """`state` with its tensors sharded as the replica's parameters are."""
    like = replica.params
    if not replica.wrapper_owns_params or not any(
        dtensor.is_sharded(like[name]) and not dtensor.is_sharded(tensor)
        for name, tensor in state.params.items()
    ):
        return state

    return sharded_like(state, like)


def sharded_like(state: TrainState, like: Mapping[str, Tensor]) -> TrainState:
    """`state` with each tensor sharded as the parameter of its name is in `like`."""

    def visit(node: Any, param: Any = None) -> Any:
        # By name, so that an EMA in extras stays compatible with the parameters.
        pairs = tree.children(node)
        if pairs is None:
            return dtensor.shard_like(param, node)
        return tree.rebuild(node, [(k, visit(child, like.get(k, param))) for k, child in pairs])

    fields = visit({"params": state.params, "opt_state": state.opt_state, "extras": state.extras})
    return attrs.evolve(state, **fields)
