"""Notice a model whose forward leaves something for the next one, outside the state.

A counter or a recurrent state in a plain attribute differs with the split of a batch, and is lost
in a checkpoint. A cache or a kept attention map is harmless. The two look alike, so when attributes
have changed, an experiment decides: does the model as it is now compute what a fresh one does?
"""

import contextlib
import dis
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.checks import writes
from ddpfn.core import context
from ddpfn.gradients.sample import sample
from ddpfn.state.copying import copy_model, tensors_of
from ddpfn.state.replica import Replica
from ddpfn.state.state import TrainState
from ddpfn.state.walks import params_of, template_of
from ddpfn.util import dtensor, rng, subclasses, torch_private, tree
from ddpfn.util.schedule import is_due

_TORCHS_OWN = {*torch_private.MODULE_BOOKKEEPING, torch_private.INTERCEPTOR}
#: From a model, its loss on one slice and the metrics that go with it.
Probe = Callable[[nn.Module], tuple[Tensor | None, Any]]


class Leftovers:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._first: dict[str, Any] | None = None
        self._passes = {True: 0, False: 0}
        self._told = False

    def before_pass(self) -> None:
        if self._first is None:
            self._first = self._marks()

    def count_pass(self, train: bool) -> bool:
        """Returns whether `check` is due."""
        self._passes[train] += 1
        return not self._told and is_due(self._passes[train])

    def check(
        self, probe: Probe | None, state: TrainState, train: bool, here: context.Context
    ) -> None:
        """A rank without rows has no `probe`. A collective."""
        first, now, world = self._first or {}, self._marks(), here.run.world
        changed = [name for name in now | first if now.get(name) != first.get(name)]
        if not world.any("checking the model's attributes", bool(changed)):
            return
        if any(map(dtensor.is_sharded, params_of(state).values())):
            suspects = [name for name in changed if self._is_read(name)]
        else:
            suspects = changed if probe and self._matter(probe, state, train, here) else []
        if names := next(
            filter(None, world.gather_objects("comparing the models", suspects[:3])), None
        ):
            self._told = True
            here.run.warn_once(
                f"The model carries {' or '.join(map(repr, names))} from one forward to the next, "
                "outside its parameters and buffers. So the result depends on how batches are "
                "split, and a checkpoint or to_module() loses it. Keep it in a buffer, made with "
                "register_buffer in __init__, or in state.extras."
            )

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        replica = self._replica
        held = {(id(m), key) for m, key in (*replica.all_places, *replica.all_buffer_places)}
        for path, module in replica.model.named_modules():
            own = {k: v for k, v in vars(module).items() if k not in _TORCHS_OWN}
            tables = (
                own | torch_private.parameter_table(module) | torch_private.buffer_table(module)
            )
            for key, value in (*tables.items(), *module.named_children()):
                if (id(module), key) not in held and not key.startswith("__"):
                    yield f"{path}.{key}".lstrip("."), value
        for path, tensor in tensors_of(replica.model).items():
            for key, value in vars(tensor).items():
                if not key.startswith(torch_private.COMPILERS_MARK):
                    yield f"{path}.{key}", value

    def _marks(self) -> dict[str, Any]:
        known: dict[int, Any] = {}  # Every layer of a large model may hold one config.
        attributes = list(self._attributes())
        for _, value in attributes:
            if id(value) not in known:
                known[id(value)] = [_mark(leaf) for _, leaf in tree.leaves(value)]
        return {name: known[id(value)] for name, value in attributes}

    def _is_read(self, name: str) -> bool:
        """A sharded model has no room for copies, so this goes by whether its code reads `name`."""
        path, _, key = name.rpartition(".")
        modules = dict(self._replica.model.named_modules())
        # The attribute may be that of a module's parameter or buffer.
        module = modules[path if path in modules else path.rpartition(".")[0]]
        code = getattr(type(module).forward, "__code__", None)
        steps = dis.get_instructions(code) if code else ()
        computed = getattr(getattr(module, key, None), "grad_fn", None) is not None
        return not computed and any(s.opname == "LOAD_ATTR" and s.argval == key for s in steps)

    def _matter(self, probe: Probe, state: TrainState, train: bool, here: context.Context) -> bool:
        fresh, working = Replica(template_of(state)), self._replica
        fresh.bind_params(params_of(state))
        fresh.bind_buffers(state.buffers)
        # The second copy of the working model shows how much a kernel varies from call to call.
        with contextlib.suppress(Exception):  # The pass itself has run, so the model is sound.
            new, used, again = (
                _outcome(probe, replica, state, train, here)
                for replica in (fresh, working, working)
            )
            eps = max(
                torch.finfo(p.dtype).eps for p in params_of(state).values() if p.is_floating_point()
            )
            noise = 10 * (used - again).norm() + min(100 * eps, 0.01) * used.norm()
            return new.shape != used.shape or bool((new - used).norm() > noise)
        return False


def _mark(leaf: Any) -> Any:
    if isinstance(leaf, nn.Parameter | nn.Module):
        return id(leaf)
    if isinstance(leaf, torch.Generator):
        return tree.checksum(leaf.get_state())
    return None if dtensor.is_sharded(leaf) else tree.fingerprint(leaf, depth=3)


def _outcome(
    probe: Probe, replica: Replica, state: TrainState, train: bool, here: context.Context
) -> Tensor:
    """The loss, the metrics and a sample of the gradient, from a copy that is then thrown away."""
    params = {id(param): params_of(state)[name] for name, param in replica.params.items()}
    live = replica.live_buffers(detached=False)
    buffers = {id(live[n]): subclasses.mapped(Tensor.clone, t) for n, t in state.buffers.items()}
    model = copy_model(replica.model, params | buffers, {})
    if not train:
        model.eval()
    with (
        context.Context(here.settings, context.Run()),
        rng.seeded("trial"),
        writes.undone(params_of(state)),
    ):
        loss, values = probe(model)
        parts = [
            torch.as_tensor(v, dtype=torch.float64, device="cpu").reshape(1)
            for v in values.values()
        ]
        if loss is not None and loss.requires_grad:
            leaves = [param for param in model.parameters() if param.requires_grad]
            loss.backward()
            parts += [sample(leaf.grad) for leaf in leaves if leaf.grad is not None]
    return torch.cat([torch.zeros(0), *parts]).nan_to_num()
