"""`Settings`: everything that the built-in transforms can say about a step."""

import enum
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs

from ddpfn.core.hook import Hook
from ddpfn.core.rows import Rows

LossFn = Callable[[Any, Any], Any]
#: `(state, grads) -> (state, metrics)`.
Update = Callable[[Any, Any], tuple[Any, Any]]
#: What a step may do, and a transform may need it to: `grad`, any forward, `apply_gradients`.
Action = Literal["grad", "model", "update"]
_CALLS = {
    "grad": "ddpfn.grad",
    "model": "ddpfn.grad or ddpfn.eval_step",
    "update": "apply_gradients",
}


class Scope(enum.Enum):
    """Which code sees a transform's setting."""

    #: The step that it is applied to, and no closure round that step.
    INSIDE = enum.auto()
    #: The closures that `compose` puts round that step too.
    WHOLE_STEP = enum.auto()
    #: The run, so it must not be hidden inside a plain function.
    RUN = enum.auto()


@attrs.frozen(eq=False, repr=False)
class Setter:
    """What a built-in transform does to the settings."""

    #: How to print the transform.
    text: str
    change: Callable[["Settings"], "Settings"] = lambda settings: settings
    #: A step can have only one transform with each key. With no key, it can have many.
    key: str | None = None
    scope: Scope = Scope.INSIDE
    #: What the step must do for this transform to have any effect.
    needs: Action | None = None

    def unused_error(self) -> ValueError:
        return ValueError(
            f"{self.text} would do nothing, because the step never "
            f"calls {_CALLS[str(self.needs)]}. Remove it, or build the step with "
            "ddpfn.train_step(loss_fn) or ddpfn.grad(loss_fn)."
        )

    def __repr__(self) -> str:
        return self.text


@attrs.frozen(eq=False)
class Wrap:
    """The arguments of `wrap_with`."""

    wrapper: Callable[..., Any]
    keywords: Mapping[str, Any]


@attrs.frozen(eq=False)
class Mesh:
    """The arguments of `with_mesh`."""

    make: Callable[[], Any]
    dim: str | int | None
    shard: Callable[[Any, Any], Any] | None


@attrs.frozen
class Slicing:
    """The arguments of `with_no_sync`."""

    count: int = 1
    max_tokens: int | None = None

    @property
    def cuts(self) -> bool:
        return self.count > 1 or self.max_tokens is not None


@attrs.frozen
class Virtual:
    """The arguments of `with_virtual_ranks`."""

    n: int
    threads: int


@attrs.frozen
class Checkpoints:
    """The arguments of `with_checkpoints`."""

    folder: Path
    every: int | str
    keep: int


@attrs.frozen(eq=False)
class Logging:
    """The arguments of `with_logging`. The sinks stay in the caller's process."""

    sinks: tuple[Callable[[dict[str, Any]], Any], ...]
    every: int

    def __reduce__(self) -> Any:
        return Logging, ((), self.every)


@attrs.frozen(eq=False)
class Outputs:
    """The argument of `with_outputs`, which stays in the caller's process."""

    sink: Callable[[dict[str, Any]], Any] | None

    def __reduce__(self) -> Any:
        return Outputs, (None,)


@attrs.frozen(eq=False, kw_only=True)
class Settings:
    #: The transforms that made these settings.
    transforms: tuple[Setter, ...] = ()

    # Read while the step runs. In each tuple, the innermost comes first.
    loss_wraps: tuple[Callable[[LossFn], LossFn], ...] = ()
    update_wraps: tuple[Callable[[Update], Update], ...] = ()
    slicing: Slicing = Slicing()
    #: Scale the loss, so that float16 gradients do not vanish.
    loss_scaling: bool = False
    #: `torch.compile` with the options of `with_compile`.
    compile: Callable[[Any], Any] | None = None
    sync_batchnorm: bool = False
    local_statistics: bool = False
    audit: bool = True
    wrap: Wrap | None = None
    donation: bool = False
    rows: Rows = attrs.Factory(Rows)

    # Read by the run.
    #: A `Source`, which `data/source.py` defines.
    data: Any = None
    state: Any = None
    hooks: tuple[Hook, ...] = ()
    #: The hook that steps the scheduler, which an update then leaves alone.
    schedule: Hook | None = None
    checkpoints: Checkpoints | None = None
    logging: Logging | None = None
    outputs: Outputs | None = None
    mesh: Mesh | None = None
    virtual: Virtual | None = None

    # Set by `assert_equivalent`.
    #: Compute as one plain process would, whatever micro-batches or wrapper a step asks for.
    plain: bool = False
    #: Sees, and may replace, the gradients just before the optimizer does.
    spy: Callable[[Any], Any] | None = None

    @property
    def slicing_in_force(self) -> Slicing:
        return Slicing() if self.plain else self.slicing
