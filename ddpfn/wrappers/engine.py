"""The engine that leaves the reduction to a user's wrapper."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ddpfn.core import context
from ddpfn.core.settings import Wrap
from ddpfn.gradients import aliases
from ddpfn.gradients.buckets import Buckets, full_gradient
from ddpfn.gradients.engine import Call, Engine, Factor, Forward, Grads, seed, zero_roots
from ddpfn.gradients.sample import sample
from ddpfn.loss import graph
from ddpfn.loss.counting import Root
from ddpfn.loss.rules import LOSS
from ddpfn.state.replica import Replica
from ddpfn.util import dtensor, torch_private
from ddpfn.wrappers import probe
from ddpfn.wrappers.adapter import Wrapper
from ddpfn.wrappers.probe import Reduction

_NARROW_TERMS = 8


def _unshard(unit: Any, _: object) -> None:
    unit.unshard()


class WrappedEngine(Engine):
    """Every rank makes the same number of wrapper calls, each reaching every parameter.

    That is the one pattern that all wrappers get right. Slices and parameters that should add
    nothing add exact zeros.
    """

    lockstep = True

    def __init__(self, replica: Replica, run: context.Run, wrap: Wrap, params: Grads) -> None:
        self.wrap, self._run, self._replica = wrap, run, replica
        self._wrapper = Wrapper(replica, run, wrap, params)
        super().__init__(replica, run)
        self.sharded = bool(self._wrapper.units)
        self._plain = {n: p for n, p in self.params.items() if not dtensor.is_sharded(p)}
        self._homes: Grads = {}
        self._fresh = True
        self._note_homes()
        self._reduction, self._probing = Reduction.MEAN, run.group.size > 1
        self._local: Grads = {}
        self._taken: Grads = {}
        self._fired = self._rounds = 0
        # With static_graph, torch asserts if the very first backward is under no_sync.
        self._sync_next = self._wrapper.offers("static_graph") is True
        for name in self._sparse & self._plain.keys():
            # A sparse gradient shares memory with one that backward still needs, and DDP divides
            # it in place.
            self._plain[name].register_hook(torch.clone)
        self._units: dict[int, int] = {}
        for number, unit in enumerate(self._wrapper.units):
            self._watch_unit(number, unit)

    def _note_homes(self) -> None:
        """Gradients from before any backward are views of the wrapper's buffer, and stay so."""
        if self._fresh:
            self._homes |= {n: p.grad for n, p in self._plain.items() if p.grad is not None}

    def _watch_unit(self, number: int, unit: Any) -> None:
        """Learn the whole parameters that FSDP puts in place during a unit's forward."""
        fills_gaps = hasattr(unit, "set_reduce_scatter_unused_params")
        if fills_gaps:
            unit.set_reduce_scatter_unused_params(True)

        def learn(*_: Any) -> None:
            for name, live in self._replica.live_params().items():
                if name in self.params and id(live) not in self.bits:
                    self.bits[id(live)] = self.bits[id(self.params[name])]
                    self._units[id(live)] = number if fills_gaps else self.bits[id(live)]
            hook.remove()

        hook = unit.register_forward_pre_hook(learn)

    def footprint(self, forward: Forward | None) -> int:
        if not self.sharded or forward is None:
            return 0
        return hash(
            frozenset(self._units.get(id(leaf), -1) for leaf in forward.graph.leaves) - {-1}
        )

    def begin(self) -> None:
        self._local, self._taken, self._fired, self._rounds = {}, {}, 0, 0
        self._clear()

    def _clear(self) -> None:
        for name, param in self.params.items():
            param.grad = self._homes[name].zero_() if name in self._homes else None

    @contextlib.contextmanager
    def slice(self, last: bool) -> Iterator[None]:
        wrapper = self._wrapper
        self._rounds += 1
        # A wrapper adds slices up in the parameters' own dtype, which in half precision suits few.
        full = bool(self._narrow) and self._rounds % _NARROW_TERMS == 0
        if not torch.is_grad_enabled():
            yield
        elif not (last or full or self._sync_next) and wrapper.can_defer:
            with wrapper.no_sync():
                yield
        else:
            if not last and not wrapper.can_defer:
                self._run.warn_once(
                    f"wrap_with: {wrapper.name} has no no_sync(), so it reduces after every "
                    "micro-batch instead of once an update. The result is right, but slower."
                )
            yield
            self._sync_next = False
            if finish := wrapper.offers("finish_grad_sync"):
                finish()
            self._take(copy=not last or not self.may_reuse_grad_memory or bool(self._homes))

    def _take(self, copy: bool) -> None:
        """Move reduced gradients out of the wrapper's reach, so that none is reduced twice."""
        for name, param in self.params.items():
            if param.grad is not None and name in self._taken:
                total = self._taken[name].float() if name in self._narrow else self._taken[name]
                self._taken[name] = total + full_gradient(param)
            elif param.grad is not None:
                grad = full_gradient(param)
                self._taken[name] = grad.clone() if copy and name in self._plain else grad
                param.grad = None  # At once, so that only one gradient is in memory twice.
        self._clear()

    def forward(self, call: Call, batch: Any, view: context.Slice) -> Forward:
        roots: list[Root] = []
        graphs: list[graph.Graph] = []

        def inside(part: Any) -> Tensor:
            output, mine = call(batch if self._wrapper.shards_root else part)
            if output.value is None or not torch.is_grad_enabled():
                return torch.zeros(1)
            graphs.append(graph.walk(output.value, *(root.tensor for root in mine)))
            # Copies, so that a hook on one changes only the gradient that comes from the total.
            mine = [root._replace(tensor=root.tensor.clone()) for root in mine]
            roots.extend(mine := [root for root in mine if root.tensor.requires_grad])
            if mine:
                parts = [root.tensor for root in mine]
            elif view.taps and not self.sharded:
                parts = [one.sum().real * 0 for one in zero_roots(output.value, view, graphs[-1])]
            else:
                parts = [output.value * 0]
            if self.sharded and len(output.scalars.get(LOSS, ((), ()))[1]) > len(mine) > 0:
                # FSDP needs the units of a term that counts nothing here, as other ranks use them.
                parts += [t.value * 0 for t in output.scalars[LOSS][1] if t.value.requires_grad]
            total = sum(parts, output.value.new_zeros(()))
            if not (reached := graph.walk(total)).opaque:
                total = sum(self._touches(self.used_by(reached.leaves)), total)
            return torch.stack([total])  # A wrapper that scatters joins its outputs by rows.

        vars(self._wrapper.shell)["_run"] = inside
        try:
            # FSDP's mixed precision would cast the whole batch, targets too.
            output = self._wrapper.module(None if self._wrapper.shards_root else batch)
        finally:
            vars(self._wrapper.shell)["_run"] = None
        self._note_homes()
        if not isinstance(output, Tensor):
            raise TypeError(
                f"wrap_with: the forward of {self._wrapper.name} must return what its module "
                f"returns, but returned {type(output).__name__}."
            )
        leaves = [leaf for part in graphs for leaf in part.leaves]
        found = graph.Graph(leaves, any(part.opaque for part in graphs))
        return Forward(
            roots,
            found,
            self.used_by(leaves),
            output.sum(),
            view.stands_in or not (view.taps or roots),
        )

    def _touches(self, used: int) -> Iterator[Tensor]:
        """A zero that depends on each unused parameter. A wrapper would wait for its gradient."""
        if used != self.everything:
            for name, param in self._plain.items():
                if not self.bits[id(param)] & used:
                    nothing = param.new_zeros(0, dtype=torch.int64)
                    sparse = name in self._sparse
                    picked = F.embedding(nothing, param, sparse=True) if sparse else param[None][:0]
                    yield picked.sum().real

    def backward(self, forward: Forward | None, factor: Factor, used: int | None) -> None:
        assert forward is not None and forward.output is not None
        self._fresh, hooks = False, []
        found = *forward.graph.leaves, *self._plain.values()  # FSDP has leaves of its own.
        leaves = {id(leaf): leaf for leaf in found if id(leaf) in self.bits}
        if forward.muted or self._probing or forward.graph.opaque:
            for key, leaf in leaves.items():
                see = functools.partial(self._see, key, forward.muted)
                hooks.append(torch_private.hook_first(leaf, see))  # The wrapper's may reduce.
        # The FSDP of torch 2.10 leaves a unit sharded when a checkpoint runs it a second time.
        hooks += [one.register_forward_pre_hook(_unshard) for one in self._wrapper.units]
        # The wrapper divides by the number of ranks.
        loss = forward.output * self.group.size
        for root in forward.roots:
            hooks.append(root.tensor.register_hook(seed(root, factor).mul))
        try:
            if loss.requires_grad:
                with self.keeping_gradients(forward.graph):
                    (self._wrapper.offers("backward") or Tensor.backward)(loss)
        finally:
            for hook in hooks:
                hook.remove()
        aliases.separate(leaves.values())

    def _see(self, key: int, muted: bool, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        if muted:
            return torch.zeros_like(grad)  # Zero times NaN would not be zero.
        self._fired |= self.bits[key]
        name = self._replica.names.get(key)
        if self._probing and name in self._plain:
            self._local[name] = sample(grad) + self._local.get(name, 0)
        return grad

    def touched(self, predicted: int) -> int:
        hidden = sum(self.bits[id(p)] for n, p in self.params.items() if n not in self._plain)
        return predicted | self._fired | hidden

    def finish(self, used: int, first: int) -> Grads:
        grads = {name: grad.to(self.params[name].dtype) for name, grad in self._taken.items()}
        self._taken = {}
        if self._probing and self._plain:
            reduced = {name: sample(grads[name]) for name in self._plain if name in grads}
            self._reduction, sure = probe.classify(
                self._local,
                reduced,
                self._replica.stepper.updated_here,
                self._run,
                self._wrapper.name,
            )
            self._probing = not sure
        wanted = {name: p for name, p in self.params.items() if self.bits[id(p)] & used}
        if self._reduction is Reduction.OWNER:
            # `grad` promises the whole gradient on every rank, for clipping and for user code.
            owned = self._replica.stepper.updated_here
            for name, param in wanted.items():
                param.grad = grads.get(name) if name in owned else None
            grads = Buckets(dict(reversed(wanted.items())), self._sparse, self.group).finish()
            self._clear()
        grads = {name: grads[name] for name in wanted if name in grads}
        if self._reduction is Reduction.SUM:
            dtensor.scale_(grads.values(), 1 / self.group.size)
        return grads

    def release(self) -> None:
        for unit in self._wrapper.units:
            unit.reshard()
