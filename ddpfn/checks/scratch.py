"""A spare copy of a model, on which the audit runs a loss and leaves no trace."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor

from ddpfn import metrics
from ddpfn.checks.writes import Writes
from ddpfn.comm.group import Group
from ddpfn.core.context import Call, Context, Run
from ddpfn.core.settings import LossFn
from ddpfn.gradients import whole
from ddpfn.gradients.cut import Cut
from ddpfn.gradients.engine import Engine, Grads
from ddpfn.gradients.job import Job
from ddpfn.gradients.run import run
from ddpfn.gradients.sample import sample
from ddpfn.gradients.split_calls import Splitter
from ddpfn.loss.graph import Graph
from ddpfn.loss.plan import Plan
from ddpfn.loss.shortcut import Shortcut
from ddpfn.loss.terms import Term
from ddpfn.loss.trace import skip_plain_layers
from ddpfn.metrics.values import BY_STEP
from ddpfn.state.replica import Replica
from ddpfn.state.state import TrainState
from ddpfn.state.template import Template
from ddpfn.state.walks import params_of
from ddpfn.util import captured, dtensor, memo, rng, torch_private, tree
from ddpfn.util.still import Still, overlaps

#: A parameter with more elements is not gathered from its shards or nudged, nor its gradient kept.
_LARGE = 1 << 18
_FEW_ROWS = 16
T = TypeVar("T")


@attrs.frozen
class Trial:
    """What a loss gave on some rows, whole or in slices."""

    #: For each slice, its rows and the terms of each scalar.
    slices: list[tuple[int, dict[Any, list[Term]]]]
    values: dict[Any, float]
    #: A sample of each parameter's gradient.
    grads: dict[str, Tensor]
    #: Whether the slices had to be rehearsed.
    rehearsed: bool
    form: frozenset[int]
    #: For each buffer that it wrote to, a sample of the change, and the size of its rounding.
    buffers: dict[str, tuple[Tensor, float]]
    #: For each slice, samples of what its call has left in the state of captured objects.
    captured: list[dict[str, Tensor]]
    #: For each metric that is no plain scalar, a sample of each of its parts.
    declared: dict[Any, dict[str, Tensor]]
    #: For each BatchNorm layer that takes a batch's statistics, the sizes of its inputs.
    normalised: dict[str, set[int]]


def whole_weights(params: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights of full size that take little memory, from ones that may be sharded. A collective.

    How a loss combines rows does not depend on the values of the weights. So only the smallest
    sharded parameters are gathered. Any other's rows are overlapping views of this rank's shard.
    """
    found, room = dict(params), max(_LARGE, sum(p.numel() for p in params.values()) // 16)
    for name, param in sorted(reversed(params.items()), key=lambda pair: pair[1].numel()):
        room -= param.numel() * dtensor.is_sharded(param)
        if dtensor.is_sharded(param) and (room < 0 or param.numel() > _LARGE):
            values, needed = dtensor.local(param).reshape(-1), sum(param.shape)
            values = values if len(values) >= needed else values.new_ones(needed)
            found[name] = values.as_strided(param.shape, [1] * param.ndim)
        else:
            found[name] = dtensor.whole(param)
    return found


class _Sampling(Engine):
    """It gives a sample in place of each large gradient, which it drops once backward has made it.

    To add up slices in full would take more memory than the step that is audited.
    """

    def begin(self) -> None:
        super().begin()
        self._samples: Grads = {}

    def _take(self, name: str, param: Any) -> None:
        if param.grad is not None:
            self._samples[name] = sample(param.grad) + self._samples.get(name, 0)
            param.grad = None

    def backward_from(
        self, found: Graph, tensors: list[Tensor], seeds: list[Tensor], used: int | None
    ) -> None:
        with contextlib.ExitStack() as hooks:
            for name, param in self.params.items():
                if param.numel() > _LARGE:
                    take = functools.partial(self._take, name)
                    hooks.enter_context(param.register_post_accumulate_grad_hook(take))
            super().backward_from(found, tensors, seeds, used)

    def finish(self, used: int, first: int) -> Grads:
        taken = self._samples
        # A parameter that was reached and has no gradient would be given one of zeros, in full.
        self._reached &= ~self.used_by(self.params[name] for name in taken)
        return super().finish(used, first) | taken


class Scratch:
    def __init__(self, template: Template) -> None:
        self._replica = Replica(template)
        skip_plain_layers(self._replica.model)
        self._trainable = list(self._replica.trainable)
        self._empty_params = {name: param.data for name, param in self._replica.params.items()}
        self._statistics: dict[Any, tuple[Tensor, Tensor]] = {}
        self._normalised: dict[str, set[int]] = {}
        for name, layer in self._replica.model.named_modules():
            if isinstance(layer, torch_private.BatchNorm):
                layer.register_forward_pre_hook(functools.partial(self._fix_statistics, name))

    def _fix_statistics(self, name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        """BatchNorm is synchronised by itself, so here every slice gets the first call's values."""
        if not inputs[0].numel():
            return
        if layer not in self._statistics and (layer.training or layer.running_mean is None):
            x = inputs[0].detach().to(torch.promote_types(inputs[0].dtype, torch.float32))
            like = next((t for t in (layer.running_mean, layer.weight) if t is not None), x)
            var, mean = torch.var_mean(x, dim=[0, *range(2, x.ndim)], correction=0)
            # With few rows the variance may be tiny, and would then blow up every rounding error.
            self._statistics[layer] = mean.to(like), (var + x.var() / 2).to(like)
        if layer in self._statistics:
            self._normalised.setdefault(name, set()).add(inputs[0].numel())
            layer.training, (layer.running_mean, layer.running_var) = False, self._statistics[layer]

    def on_some_ranks(
        self,
        job: Job,
        state: TrainState,
        ranks: Container[int],
        experiment: Callable[[], T],
        gradients: bool = True,
    ) -> list[T]:
        """What `experiment` gives on each of those ranks. It may call `run`. A collective."""
        group, found = job.here.run.group, []
        params = whole_weights(params_of(state))
        if group.rank in ranks:
            self._params, self._buffers, self.writes = params, state.buffers, Writes()
            wanted = (name for name in self._trainable if job.wrt is None or name in job.wrt)
            self._differentiable = list(wanted) if gradients else []
            try:
                with (
                    rng.preserved(),
                    memo.restored(job.fn),
                    warnings.catch_warnings(action="ignore"),
                    torch.compiler.set_stance("force_eager"),
                ):
                    found.append(experiment())
            finally:
                self._replica.bind_params(self._empty_params)  # It must not keep a state alive.
                self._params, self._buffers, self._statistics = {}, {}, {}
        by_rank = group.gather_objects(f"{job.name}, in its audit", found)
        return [one for part in by_rank for one in part]

    @property
    def model(self) -> torch.nn.Module:
        return self._replica.model

    @contextlib.contextmanager
    def without_zero_weights(self) -> Iterator[None]:
        """A layer that starts at zero, as a head or an adapter may, hides a clip before it."""
        params = self._params
        self._params = {name: _woken(param) for name, param in params.items()}
        try:
            yield
        finally:
            self._params = params

    def run(
        self,
        plan: Plan,
        job: Job,
        slices: list[tuple[Any, int]],
        still: Still,
        nudge: int = 0,
        splitter: Splitter | None = None,
        order: list[int] | None = None,
        scale: float = 1.0,
    ) -> Trial:
        """Run the loss of `job` on `slices`, as the only rank.

        Args:
            nudge: If not 0, a seed for other random numbers and for the weights' last bits.
            splitter: Run the one slice as the plan Whole does.
            order: As in `Cut`.
            scale: As in `Job`.
        """
        replica, params, here = self._replica, self._params, job.here
        slices, rows = tree.map_tensors(Tensor.clone, slices), sum(size for _, size in slices)
        replica.train_only(self.differentiated(rows, job))
        replica.bind_params({n: _nudged(p, nudge) for n, p in params.items()} if nudge else params)
        seen: dict[int, Any] = {}
        self._normalised = {}
        left: list[dict[str, Tensor]] = []
        weights = {**captured_weights(job.fn), **replica.params}
        settings = attrs.evolve(here.settings, local_statistics=False, compile=None)
        alone = Context(settings, Run(device=here.run.device), Call())
        job = Job(
            fn=functools.partial(_call_and_restore_captures, job.fn, self.writes, left),
            share=None,
            cut=Cut(slices, rows, len(slices), order=order),
            deals=order is not None,
            here=alone,
            replica=replica,
            engine=_Sampling(replica, alone.run),
            scale=scale if job.train else None,
            name=job.name,
            step=job.step,
            wrt=job.wrt,
            seed=lambda rank, index: ("audit", nudge),
            shortcut=Shortcut(),
            simulated_rank=functools.partial(
                _simulated_rank, len(slices), job.cut.most > 1, here.run.group
            ),
            watch=lambda index, output: seen.update({index: _detached(output.scalars)}),
        )
        still.before_write = self.writes.before_write
        self.writes.watch(weights)
        for rehearses in (False, True):
            plan = attrs.evolve(
                plan,
                whole=None,
                lockstep=False,
                runs_on_every_rank=False,
                group_size=1,
                rehearses=rehearses,
            )
            replica.bind_buffers(self._buffers)
            replica.restore_modes()
            try:
                with contextlib.nullcontext() if job.train else replica.evaluating(params), still:
                    if splitter is None:
                        outcome = run(plan, job)
                    else:
                        outcome = whole.run_split(plan, job, slices[0][0], rows, splitter)
            finally:
                self.writes.undo()
            if outcome.grads is not None:
                break
        plain = {k: m for k, m in outcome.metrics.items() if (k,) in outcome.total.tallies}
        return Trial(
            slices=[(size, seen[index]) for index, (_, size) in enumerate(slices)],
            values=metrics.scalars(plain),
            # Here, since `still` slows every operator. A sample of a sample is that sample.
            grads={name: sample(grad) for name, grad in (outcome.grads or {}).items()},
            rehearsed=rehearses,
            form=outcome.total.form,
            buffers=self._changes() if job.train else {},
            captured=left[-len(slices) :],
            declared=_declared({k: m for k, m in outcome.metrics.items() if k not in plain}),
            normalised=self._normalised,
        )

    def differentiated(self, rows: int, job: Job) -> list[str]:
        """On more rows than a real slice has, only the last layers or none, to spare memory."""
        names = [name for name in self._differentiable if not overlaps(self._params[name])]
        if rows <= (most := job.cut.largest):
            return names
        return names[len(names) * 2 // 3 :] if rows <= max(2 * most, _FEW_ROWS) else []

    def _changes(self) -> dict[str, tuple[Tensor, float]]:
        found = {}
        for name, new in self._replica.live_buffers().items():
            old, owner = self._buffers[name], self._replica.buffer_owners[name][0]
            if isinstance(owner, torch_private.BatchNorm) or torch_private.is_composite(new):
                continue
            if new.shape != old.shape or tree.checksum(new) != tree.checksum(old):
                after, eps = (
                    sample(new),
                    torch.finfo(new.dtype).eps if new.is_floating_point() else 0,
                )
                before = sample(old) if new.shape == old.shape else 0
                found[name] = after - before, 4 * eps * float(after.norm())
        return found


def _declared(values: metrics.Metrics) -> dict[Any, dict[str, Tensor]]:
    """Those whose value needs no code of the user's."""
    found = {}
    for name, metric in values.items():
        if isinstance(metric, BY_STEP) or (type(metric) is metrics.Gather and metric.then is None):
            found[name] = {path: _as_sample(leaf) for path, leaf in tree.leaves(metric.compute())}
    return found


def _simulated_rank(
    slices: int, micro_batched: bool, group: Group, index: int, gathers: bool
) -> tuple[int, int]:
    """Slices pose as ranks, unless the real run has micro-batches, which share one rank.

    `rank()` stays true until a collective, since it may guard what only one rank must do.
    """
    rank, size = (0, 1) if slices == 1 else (0, group.size) if micro_batched else (index, slices)
    return rank if gathers else group.rank, size


def captured_weights(*functions: Any) -> dict[str, Tensor]:
    """The parameters of the modules that these have captured, such as a teacher."""
    modules = captured.named(functions, (torch.nn.Module,), {})
    return {f"{at}.{name}": p for at, one in modules for name, p in one.named_parameters()}


def _call_and_restore_captures(
    fn: LossFn, writes: Writes, left: list[dict[str, Tensor]], model: Any, batch: Any
) -> Any:
    """Every call finds the objects that `fn` has captured as they were."""
    writes.before_call()
    with memo.restored(fn) as before:
        result = fn(model, batch)
        with torch_private.outside_transforms():
            changes = (one for one in before.changes() if one.is_state)
            left.append({one.name: _as_sample(one.now) for one in changes})
        return result


def _as_sample(value: Any) -> Tensor:
    is_number = isinstance(value, Tensor | int | float)
    return sample(torch.as_tensor(value if is_number else tree.mark(value)))


def _woken(param: Tensor) -> Tensor:
    is_plain = param.is_floating_point() and not torch_private.is_composite(param)
    if not is_plain or param.itemsize == 1 or overlaps(param) or param.any():
        return param
    return torch.empty_like(param).normal_(std=0.02)


def _nudged(param: Tensor, seed: int) -> Tensor:
    exact = not param.is_floating_point() or torch_private.is_composite(param)
    if exact or param.numel() > _LARGE or overlaps(param):
        return param
    signs = (torch.arange(param.numel(), device=param.device) * (seed + 0.7)).sin().sign()
    return param * (1 + torch.finfo(param.dtype).eps * signs.view(param.shape).to(param.dtype))


def _detached(scalars: dict[Any, tuple[Any, list[Term]]]) -> dict[Any, list[Term]]:
    def plain(term: Term) -> Term:
        fields = attrs.astuple(term, recurse=False)
        values: list[Any] = [one.item() if isinstance(one, Tensor) else one for one in fields]
        return Term(*values)

    return {name: list(map(plain, terms)) for name, (_, terms) in scalars.items()}
