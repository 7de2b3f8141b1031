"""`Step` and `compose`: a step function, with the settings that transforms have given it."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import attrs

from ddpfn import metrics, virtual
from ddpfn.core import context
from ddpfn.core.context import Call, Context, Usage
from ddpfn.core.hook import StepFn
from ddpfn.core.settings import LossFn, Scope, Setter, Settings, Update
from ddpfn.metrics import Metrics, unpack
from ddpfn.state import walks
from ddpfn.util import frames, rng

Transform = Callable[[StepFn], StepFn]
_EMPTY = (
    "This rank's batch was empty: the global batch had no rows left for it. ddpfn.grad and "
    "eval_step allow for that, and a step's own code must too."
)


@attrs.frozen(eq=False, repr=False)
class BuiltIn(Setter):
    """A transform that changes the settings, and may put `wrap` round the step's function."""

    wrap: Transform | None = None
    #: Whether it lets code of the user's see states or gradients.
    runs_users_code: bool = False

    def __call__(self, step: StepFn) -> "Step":
        inner = as_step(step, self.text)
        _refuse_a_second(self, inner.transforms)
        if self.needs == "grad" and inner.trains is False:
            raise self.unused_error()
        # A copy, so that applying one object twice gives two transforms.
        applied = self if self.key else attrs.evolve(self)
        return Step(
            inner.fn if self.wrap is None else self.wrap(inner.fn),
            (*inner.text, self.text),
            (*inner.transforms, applied),
            (*inner.in_force, applied),
            inner.is_built_in and not self.runs_users_code,
            inner.trains,
        )


def on_loss(wrap: Callable[[LossFn], LossFn], text: str, key: str | None = None) -> BuiltIn:
    """A transform that puts `wrap` round each loss function of a step."""

    def change(settings: Settings) -> Settings:
        return attrs.evolve(settings, loss_wraps=(wrap, *settings.loss_wraps))

    return BuiltIn(text, change, key, needs="model")


def on_update(wrap: Callable[[Update], Update], text: str, key: str | None = None) -> BuiltIn:
    """A transform that puts `wrap` round each update of a step, and returns the wrap's metrics.

    The step still counts as built in, so `wrap` must not keep or read a state after updating it.
    """

    def change(settings: Settings) -> Settings:
        return attrs.evolve(settings, update_wraps=(wrap, *settings.update_wraps))

    return BuiltIn(text, change, key, needs="update", wrap=adding_update_metrics)


def adding_update_metrics(step: StepFn) -> StepFn:
    def joined(state: Any, batch: Any) -> tuple[Any, Any]:
        state, values = unpack(step(state, batch))
        return state, context.current().call.ledger.join(values)

    return joined


def _refuse_a_second(new: Setter, present: tuple[Setter, ...]) -> None:
    for old in present:
        if new.key is not None and old.key == new.key:
            raise ValueError(
                f"{new.text} is applied to a step that already has {old.text}. Keep one of them."
            )


def _applied(transforms: tuple[BuiltIn, ...], settings: Settings) -> Settings:
    """`settings` changed by `transforms`, which are further inside than those that it has."""
    for transform in reversed(transforms):
        settings = transform.change(settings)
    return attrs.evolve(settings, transforms=(*transforms, *settings.transforms))


@attrs.frozen(eq=False, repr=False)
class Step:
    """A step with settings. It is still a function `(state, batch) -> (state, metrics)`.

    Transforms make these, and printing one lists them. Its fields are not public.
    """

    fn: StepFn
    #: How to print it: the step, then each transform.
    text: tuple[str, ...]
    #: Its built-in transforms, innermost first.
    transforms: tuple[BuiltIn, ...] = ()
    #: Those that apply to all of `fn`, rather than to a step inside a user's closure.
    in_force: tuple[BuiltIn, ...] = ()
    #: Every part of it is built in. So no code of the user's but a loss can see a state.
    is_built_in: bool = False
    #: Whether it calls `grad`, where that is known.
    trains: bool | None = None
    settings: Settings = attrs.Factory(
        lambda self: _applied(self.in_force, context.NO_SETTINGS), takes_self=True
    )

    def __call__(self, state: Any, batch: Any) -> tuple[Any, Metrics]:
        outer = context.current()
        if outer.loop is not None:
            return outer.loop.call(self, state, batch)
        settings = self._settings_inside(outer)
        if outer.call.usage is not None:  # Another step has called this one.
            with Context(settings, outer.run, outer.call, outer.slice, outer.updating):
                return unpack(self.fn(state, batch))
        if self.trains is not False:
            outer.check_is_alone("A step")
        if settings.virtual is not None and not outer.run.active:
            return virtual.call(settings, state, batch, self._call_directly)
        with contextlib.nullcontext() if self.is_built_in else rng.preserved():
            here = Context(settings, outer.run, Call(replicated=outer.call.replicated))
            return self._call_directly(here.on(walks.device_of(state)), state, batch)

    def innermost_settings(self) -> Settings:
        """The settings of its innermost function, where all its transforms are in force."""
        return _applied(self.transforms, context.NO_SETTINGS)

    def _settings_inside(self, outer: Context) -> Settings:
        if outer.call.usage is None and not outer.run.active:
            return self.settings
        new = tuple(one for one in self.in_force if one not in outer.settings.transforms)
        for transform in new:
            _refuse_a_second(transform, outer.settings.transforms)
            if transform.scope is Scope.RUN and outer.run.active:
                raise ValueError(
                    f"{transform.text} is hidden inside a plain function, where the run cannot "
                    "see it. Apply your own transform in ddpfn.compose(step, ...), which "
                    "carries settings across it. To validate, use with_validation."
                )
            if outer.call.usage is not None:
                outer.call.usage.expect(transform)
        return _applied(new, outer.settings) if new else outer.settings

    def _call_directly(self, outer: Context, state: Any, batch: Any) -> tuple[Any, Metrics]:
        usage = Usage(self.transforms)
        clock = walks.clock(state)
        call = attrs.evolve(
            outer.call, batch=batch, clock=clock, usage=usage, owner=self.fn, losses=[]
        )
        result = enter(self, Context(outer.settings, outer.run, call), state)
        usage.check()
        return result

    def __repr__(self) -> str:
        return self.text[0] if len(self.text) == 1 else f"compose({', '.join(self.text)})"


def enter(step: Step, here: Context, state: Any) -> tuple[Any, Metrics]:
    """Run `step` as the outermost one, on the batch of `here`. It reseeds the generators."""
    call = here.call
    if not step.is_built_in:
        seed = next((one.seed for one in walks.states_in(state)), 0)
        rng.reseed("step", seed, call.clock, call.idle, here.run.group.rank)
    with here:
        try:
            state, values = unpack(step.fn(state, call.batch))
        except Exception as error:
            if call.loaded == 0 and not step.is_built_in:
                error.add_note(_EMPTY)
            raise
        return state, metrics.as_metrics(
            values, lambda: here.count(call.batch), "step", call.ledger
        )


def name_of(value: Any) -> str:
    if isinstance(value, Step | BuiltIn):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def as_step(step: Any, where: str) -> Step:
    if isinstance(step, Step):
        return step
    if not callable(step) or isinstance(step, BuiltIn):
        raise TypeError(
            f"{where}: expected a step, (state, batch) -> (state, metrics), got {name_of(step)}."
        )
    return Step(step, (name_of(step),))


def compose(step: StepFn, *transforms: Transform) -> Step:
    """Apply transforms to a step. The first is innermost.

    A transform is any function `step -> step`. What a run needs from the built-in ones, such as
    its data and its state, is carried across your own, so those can stand anywhere.

    Examples:
        >>> compose(ddpfn.train_step(loss_fn), ddpfn.with_no_sync(4))
        compose(train_step(loss_fn), with_no_sync(4))
    """
    result = as_step(step, "compose")
    for transform in transforms:
        name = name_of(transform)
        if not callable(transform):
            raise TypeError(f"compose: expected a transform, step -> step, got a {name}.")
        if inspect.isfunction(transform) and frames.is_ours(transform.__code__.co_filename):
            raise TypeError(f"compose: {name} makes a transform when called. Write {name}(...).")
        made = as_step(transform(result), f"compose: the result of {name}")
        # A closure hides the transforms of the step that it wraps.
        hidden = tuple(one for one in result.transforms if one not in made.transforms)
        for one in made.transforms:
            _refuse_a_second(one, hidden)
        carried = tuple(one for one in hidden if one.scope is not Scope.INSIDE)
        every, in_force = hidden + made.transforms, carried + made.in_force
        result = Step(made.fn, (*result.text, name), every, in_force, made.is_built_in, made.trains)
    return result
