"""ddpfn's own engine, which also defines the interface that the wrapped one implements."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from ddpfn.core import context
from ddpfn.gradients import aliases
from ddpfn.gradients.buckets import Buckets, full_gradient
from ddpfn.loss import graph
from ddpfn.loss.counting import Root
from ddpfn.loss.output import Output
from ddpfn.loss.rules import Key
from ddpfn.state import optim
from ddpfn.state.replica import Replica
from ddpfn.util import torch_private

Grads = dict[str, Tensor]


#: From what a wrapper passes on as the batch, the loss function's output and the roots of its loss.
Call = Callable[[Any], tuple[Output, list[Root]]]
#: What to multiply the weight of a root by, given the root's key.
Factor = Callable[[Key | None], float]


@attrs.frozen
class Forward:
    """One slice's forward, and what a backward needs of it."""

    roots: list[Root]
    graph: graph.Graph
    #: The set of the parameters among the graph's leaves.
    used: int = 0
    #: What a wrapper returned. Backward then starts there, and hooks give the roots their weights.
    output: Tensor | None = None
    #: This slice adds nothing, so whatever reaches the parameters must be dropped.
    muted: bool = False


def zero_roots(loss: Tensor | None, view: context.Slice, found: graph.Graph) -> list[Tensor]:
    """Where a slice that adds nothing starts backward, to join that of the loss's collectives."""
    if loss is None or not loss.requires_grad:
        return view.taps
    if (view.taps or found.opaque or (view.stands_in and found.communicates)) and loss.isfinite():
        return [loss]
    return [tap for tap in view.taps if tap.grad_fn in found.nodes]  # Zero times NaN is not zero.


def seed(root: Root, factor: Factor) -> Tensor:
    weight = root.weight * factor(root.key)
    if isinstance(weight, Tensor):
        return weight.to(root.tensor)
    return root.tensor.new_full(root.tensor.shape, weight)


def _copied(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.clone()


def declared_sparse(replica: Replica) -> set[str]:
    return {
        name
        for name, (owner, _) in replica.places.items()
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse
    }


class Engine:
    """Runs the model directly, and sums its gradients through the group.

    A set of parameters is an integer with one bit for each of `replica.trainable`.
    """

    #: Every rank must run the same number of forwards and backwards.
    lockstep = False
    #: Forwards communicate too, so ranks compare notes after each of them.
    sharded = False
    #: No code of the user's sees a pass's gradients, so they may stay in a wrapper's own memory.
    may_reuse_grad_memory = False

    def __init__(self, replica: Replica, run: context.Run) -> None:
        self.group, self._device = run.group, run.device
        self.params = replica.trainable
        self.bits = {id(param): 1 << i for i, param in enumerate(self.params.values())}
        self.everything = (1 << len(self.params)) - 1
        self._sparse = declared_sparse(replica)
        for optimizer in replica.optimizers:
            if isinstance(optimizer, torch.optim.SparseAdam):
                self._sparse |= {replica.names[id(param)] for param in optim.params_of(optimizer)}
        self._buckets: dict[int, Buckets] = {}
        #: The parameters in the order that this rank's first backward reaches them, and the order
        #: of the buckets, which all ranks share.
        self._arrival: list[str] = []
        self._order: list[str] | None = None
        self._names = replica.names
        self._started: Buckets | None = None
        #: What this rank's gradients are multiplied by as they join the sum.
        self.correction = 1.0
        #: Whether a graph has had a backward of its own, or leaves that are not the model's.
        self._opaque = False
        self._foreign = False
        #: What the losses reach. Where only terms that count nothing do, the gradient is zero.
        self._reached = 0
        self._untouched = True
        self._narrow = {name: p for name, p in self.params.items() if p.itemsize < 4}
        #: Their gradients so far, in float32: a half-precision sum loses its later terms.
        self._wide: Grads = {}

    def used_by(self, leaves: Iterable[Tensor]) -> int:
        return sum(set(map(self.bits.get, map(id, leaves), itertools.repeat(0))))

    def footprint(self, forward: Forward | None) -> int:
        """What must be equal on all ranks for this slice's backward to be safe."""
        return 0

    def begin(self) -> None:
        """Drop what an earlier call left, even one that failed."""
        if self._started is not None:
            self._started.forget()
        self._started, self._reached, self._untouched, self._wide = None, 0, True, {}
        self.correction = 1.0
        for param in self.params.values():
            param.grad = None

    def slice(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """The context of one slice's forward and backward."""
        return self._summing_wide(last) if self._narrow else contextlib.nullcontext()

    @contextlib.contextmanager
    def _summing_wide(self, last: bool) -> Iterator[None]:
        while last and self._wide:
            name, total = self._wide.popitem()
            self._narrow[name].grad = total.to(self._narrow[name].dtype)
        yield
        for name, param in () if last else self._narrow.items():
            if param.grad is not None:
                grad, param.grad = param.grad.float(), None
                self._wide[name] = grad + self._wide[name] if name in self._wide else grad

    def forward(self, call: Call, batch: Any, view: context.Slice) -> Forward:
        output, roots = call(batch)
        roots = [root for root in roots if root.tensor.requires_grad]
        found, used = self._examine(view, output.value, *[root.tensor for root in roots])
        if not roots:
            roots = [Root(tensor, 0.0, None) for tensor in zero_roots(output.value, view, found)]
        return Forward(roots, found, used)

    def _examine(self, view: context.Slice, *roots: Tensor | None) -> tuple[graph.Graph, int]:
        """The graph of a forward that has just ended, and the parameters in it."""
        if self._untouched and [p for p in self.params.values() if p.grad is not None]:
            raise RuntimeError(
                "loss_fn called backward() itself. Remove that, and return the loss."
            )
        self._untouched = False
        found = graph.walk(*roots)
        used = self.used_by(found.leaves)
        self._foreign = self._foreign or used.bit_count() < len(found.leaves)
        self._opaque = self._opaque or found.opaque
        if self._order is None and not self._arrival and self.group.overlaps:
            self._arrival = [self._names[id(p)] for p in graph.arrival(found) if id(p) in self.bits]
        self._reached |= 0 if view.stands_in else used
        return found, used

    def backward(self, forward: Forward | None, factor: Factor, used: int | None) -> None:
        """With `used`, this is the last backward, and reduction may start during it."""
        if forward is not None and forward.roots and self.params:
            tensors = [root.tensor for root in forward.roots]
            seeds = [seed(root, factor) for root in forward.roots]
            with self.keeping_gradients(forward.graph):
                self.backward_from(forward.graph, tensors, seeds, used)
            if used is None:  # The next slice may add to them.
                aliases.separate(self.params.values())
        if used is not None and self.group.overlaps:  # The rest need not wait for an exchange.
            self._started = self._started or self._buckets_for(used)
            self._started.send_the_rest()

    def keeping_gradients(self, found: graph.Graph) -> contextlib.AbstractContextManager[Any]:
        """Autograd keeps a leaf's first gradient without a copy, even if a CUDA graph owns it."""
        if not torch_private.has_cuda_graphs(self._device):
            return contextlib.nullcontext()
        hooks = contextlib.ExitStack()
        for leaf in found.leaves:
            if leaf.grad is None:
                hooks.enter_context(torch_private.hook_first(leaf, _copied))
        return hooks

    def backward_from(
        self, found: graph.Graph, tensors: list[Tensor], seeds: list[Tensor], used: int | None
    ) -> None:
        # `inputs` keeps gradients out of other modules, such as a teacher that the loss calls.
        inputs = list(self.params.values()) if self._foreign and not self._opaque else []
        self._started = (
            self._buckets_for(used) if used is not None and self.group.overlaps else None
        )
        if self._started is None or not self._started.can_overlap:
            return torch_private.backward(tensors, seeds, inputs)
        with self._started.overlapping(found):
            torch_private.backward(tensors, seeds, inputs)

    def touched(self, predicted: int) -> int:
        """The parameters that this rank's backwards did reach."""
        return self._reached | self.used_by(p for p in self.params.values() if p.grad is not None)

    def finish(self, used: int, first: int) -> Grads:
        """The sum over ranks of the gradients of the `used` parameters.

        Some rank may have begun to sum those of `first`, which were expected to be the same.
        """
        if self.group.size > 1:
            sums = (self._started or self._buckets_for(first)).finish()
            sums |= self._buckets_for(used & ~first).finish() if used & ~first else {}
            wanted = (name for name, param in self.params.items() if self.bits[id(param)] & used)
            grads = {name: sums[name] for name in wanted if name in sums}
        else:
            for name, param in self.params.items():
                if param.grad is None and self.bits[id(param)] & self._reached:
                    zeros = torch.zeros_like(param, dtype=param.grad_dtype)
                    param.grad = zeros.to_sparse(1) if name in self._sparse else zeros
            aliases.separate(self.params.values())
            grads = {n: full_gradient(p) for n, p in self.params.items() if p.grad is not None}
        self.begin()
        return grads

    def _buckets_for(self, used: int) -> Buckets:
        if used not in self._buckets:
            if len(self._buckets) > 16:  # A mixture of experts can use a new set at each step.
                self._buckets.clear()
            self._order = self._order or self._agreed_order()
            ordered = ((name, self.params[name]) for name in self._order)
            chosen = {name: p for name, p in ordered if self.bits[id(p)] & used}
            self._buckets[used] = Buckets(chosen, self._sparse, self.group)
        self._buckets[used].factor = self.correction
        return self._buckets[used]

    def _agreed_order(self) -> list[str]:
        """Ranks' graphs may differ, so all take the order of the first rank that has one."""
        seen: list[list[str]] = []
        sizes = (p.nbytes / self.group.bucket_bytes(p.device) for p in self.params.values())
        if self.group.overlaps and sum(sizes) > 1:
            seen = self.group.gather_objects("ordering the gradients", self._arrival)
        return list(dict.fromkeys([*next(filter(None, seen), ()), *reversed(self.params)]))

    def release(self) -> None:
        """Called when a pass without a backward ends."""
