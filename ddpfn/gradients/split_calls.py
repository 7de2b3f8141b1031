"""Split a module's calls among the ranks, inside a loss that each runs on the global batch.

A rank runs the module on its part of the arguments' rows, and gathers the results. So the
loss sees what one process would. All ranks then compute the same loss, and each weights it by
1 / ranks. The backward of the gather adds those up again, for the rows that each rank has run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ddpfn.comm.group import Group
from ddpfn.core import collectives, context
from ddpfn.core.collectives import current_step
from ddpfn.core.settings import LossFn
from ddpfn.gradients import buffers, joining
from ddpfn.loss.plan import CallKind, Cuts, Whole
from ddpfn.loss.trace import Trace
from ddpfn.util import rng, torch_private, tree
from ddpfn.util.cuts import even_parts
from ddpfn.util.exceptions import SplitError

#: From a call's rows, the bounds of each slice that this rank runs. It may have empty ones.
Bounds = Callable[[int], list[tuple[int, int]]]
_FLAGS = (bool, str, type(None))


def kind_of(name: str, given: Any) -> CallKind:
    """Calls are of one kind if they differ only in numbers and in the sizes of tensors."""
    layout = (
        (path, leaf if type(leaf) in _FLAGS else getattr(leaf, "ndim", type(leaf).__name__))
        for path, leaf in tree.leaves(given)
    )
    return name, frozenset(layout)


def tensors_in(value: Any) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in tree.leaves(value) if isinstance(leaf, Tensor)}


def bounds_for(group: Group, slices: int, same_number: bool) -> Bounds:
    """With `same_number`, every rank makes as many calls, as a sharded module needs."""

    def bounds(rows: int) -> list[tuple[int, int]]:
        shares = even_parts(rows, group.size)
        first, last = shares[group.rank]
        count = min(slices, shares[0][1] if same_number else max(1, last - first))
        return [(first + a, first + b) for a, b in even_parts(last - first, count)]

    return bounds


@contextlib.contextmanager
def replacing_forwards(modules: dict[str, nn.Module], around: Callable[..., Any]) -> Iterator[None]:
    """Make each module run `around(name, forward, *args, **kwargs)`. Its hooks stay outside."""
    own = {name: vars(module).get("forward") for name, module in modules.items()}
    for name, module in modules.items():
        vars(module)["forward"] = functools.partial(around, name, module.forward)
    try:
        yield
    finally:
        for name, module in modules.items():
            del vars(module)["forward"]
            if own[name] is not None:
                vars(module)["forward"] = own[name]


@attrs.define(eq=False)
class Splitter:
    """For one pass."""

    whole: Whole
    group: Group
    bounds: Bounds
    #: Keep no activations, and run each slice again in backward. So only one slice's are in memory.
    recomputes: bool
    #: The bytes that this pass has gathered.
    gathered: int = 0
    #: How often a BatchNorm layer inside a split call has gathered its statistics.
    synced_layers: int = 0
    #: The name of the module that is running, if its call is split.
    inside: str | None = None
    #: For the audit: it sees the kind of each split call, and its joined result.
    watch: Callable[[CallKind, Any], object] = lambda kind, result: None
    #: The modules whose split calls the loss has differentiated itself, as for a gradient penalty.
    #: That would need each rank's rows from all, so such a pass is wrong.
    differentiated: set[str] = attrs.Factory(set)
    #: Hooks that last until the loss returns.
    _hooks: contextlib.ExitStack | None = None

    def call_loss(self, fn: LossFn, model: nn.Module, batch: Any) -> Any:
        try:
            with contextlib.ExitStack() as self._hooks:
                return fn(model, batch)
        finally:
            self._hooks = None

    def splitting(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        modules = {name: model.get_submodule(name) for name, _ in self.whole.calls}
        return replacing_forwards(modules, functools.partial(_around, self))

    def call(self, name: str, forward: Any, given: tuple[Any, Any]) -> Any:
        cuts, tensors = self.whole.calls.get(kind := kind_of(name, given)), tensors_in(given)
        sizes = {tensors[path].shape[dim] for path, dim in cuts.inputs.items()} if cuts else ()
        view = context.current().slice
        in_torch_func = any(map(torch_private.is_transformed, tensors.values()))
        can_cut = len(sizes) == 1 and 0 not in sizes and not in_torch_func
        # A kind of call that no audit has seen is left whole, which is always exact.
        if cuts is None or not (can_cut and view and view.is_whole):
            return forward(*given[0], **given[1])
        self.inside, synced = name, self.synced_layers
        results = self._run_slices(name, forward, cuts, given, *sizes)
        if not self._can_join(name, results and results[1]) or results is None:
            if self.synced_layers > synced:  # They have updated their statistics already.
                raise _unjoinable(name)
            self.inside = None
            return forward(*given[0], **given[1])
        self.inside = None
        first, parts = results

        def whole(path: str, leaf: Any) -> Any:
            if path not in cuts.outputs:
                return leaf
            mine = torch.cat([one[path] for one in parts])
            joined = collectives.gather_over(self.group, mine, f"the output of {name!r}")
            if self._hooks is not None and (node := joined.grad_fn) is not None:
                note = node.register_prehook(lambda _: self.differentiated.add(name))
                self._hooks.enter_context(note)
            return joined.movedim(0, cuts.outputs[path]).contiguous()

        self.watch(kind, result := tree.map_by_path(whole, first))
        return result

    def _can_join(self, name: str, parts: list[dict[str, Tensor]] | None) -> bool:
        """A module may pad its output to its longest row, as after packing. A collective."""
        widths = {tuple(tuple(t.shape[1:]) for t in one.values()) for one in parts or ()}
        by_rank = self.group.gather_objects(f"the widths of the output of {name!r}", widths)
        return all(by_rank) and len(set().union(*by_rank)) == 1

    def _run_slices(
        self, name: str, forward: Any, cuts: Cuts, given: Any, rows: int
    ) -> tuple[Any, list[dict[str, Tensor]]] | None:
        """The first slice's result, and each one's outputs with their rows first.

        None if the module now returns other tensors than the audit saw.
        """
        # Drawn from the loss's own numbers, so that it is the same if a checkpoint runs this again.
        seed, parts = int(torch.randint(2**62, (), device="cpu")), list[dict[str, Tensor]]()
        for start, stop in self.bounds(rows):
            # A slice without rows stands in with the first row, and keeps none of its results.
            stands_in = start == stop
            part = range(1) if stands_in else range(start, stop)
            run = functools.partial(self._run_slice, forward, cuts, given, part, seed, stands_in)
            if self.recomputes and torch.is_grad_enabled():
                # The tensors tell torch which device's autocast to repeat. `run` seeds itself.
                tensors = tensors_in(given).values()
                result = checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)
            else:
                result = run()
            if (found := tensors_in(result)).keys() != cuts.outputs.keys() | cuts.constants:
                return None
            outputs = {path: found[path].movedim(dim, 0) for path, dim in cuts.outputs.items()}
            if not parts:
                first = result
                self._count(name, sum(t.nbytes for t in outputs.values()) * rows // len(part))
            parts.append({path: t[:0] if stands_in else t for path, t in outputs.items()})
        return first, parts

    def _count(self, name: str, size: int) -> None:
        self.gathered += size
        if self.gathered > joining.MOST_GATHERED:
            raise joining.TooLarge(f"the output of {name or 'the model'!r}", self.gathered)

    def _run_slice(
        self, forward: Any, cuts: Cuts, given: Any, part: range, seed: int, stands_in: bool, *_: Any
    ) -> Any:
        def cut(path: str, leaf: Any) -> Any:
            if path not in cuts.inputs:
                return leaf
            # A copy, since a module may change its arguments, and may be run again.
            return leaf.narrow(cuts.inputs[path], part.start, len(part)).clone()

        args, kwargs = tree.map_by_path(cut, given)
        here = context.current()
        view = context.Slice(lambda: (0, 1), stands_in, self._on_collective, [], current_step())
        call = attrs.evolve(here.call, replicated=False)
        inside = context.Context(
            here.settings, attrs.evolve(here.run, group=self.group), call, view
        )
        compile = here.settings.compile
        with inside, rng.seeded("split call", seed, part.start):
            return (compile(forward) if compile else forward)(*args, **kwargs)

    def _on_collective(self, name: str, values: list[Any]) -> list[Any] | None:
        """The audit has shown that the module's results need no collective but BatchNorm's."""
        if name != buffers.BATCHNORM:
            return values
        if self.recomputes:
            raise buffers.in_slices_error()
        self.synced_layers += 1
        return None


@collectives.uncompiled
def _around(splitter: Splitter, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The trace shows a module that changes its form, but would recompile one at each call.
    hidden = (Trace,) if context.current().settings.compile else ()
    return torch_private.outside_mode(hidden, splitter.call, name, forward, (args, kwargs))


def _unjoinable(name: str) -> SplitError:
    return SplitError(
        f"The loss looks across rows, so the ranks split the calls of {name or 'the model'!r}, but "
        "its outputs for different rows differ in shape. Pad them to one shape. To let each slice "
        "see only its own rows, as DDP does, add ddpfn.with_local_statistics()."
    )
