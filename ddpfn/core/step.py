"""`Step` and `compose`: a step function with the settings that transforms recorded on it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from ddpfn.core import context, metrics
from ddpfn.core.context import Setting
from ddpfn.core.state import states_in
from ddpfn.util import rng

StepFn = Callable[[Any, Any], tuple[Any, Any]]
Transform = Callable[[StepFn], StepFn]

#: Transforms that act only through `grad`, and so would be ignored by a step without it.
NEED_GRAD = ("with_no_sync", "wrap_with")
NEED_MODEL = ("with_autocast", "with_compile", "with_sync_batchnorm")


@attrs.frozen(eq=False, repr=False)
class Step:
    """A step with settings. It is still a function `(state, batch) -> (state, metrics)`.

    Transforms make these, and printing one lists them. Its fields are not public.
    """

    fn: StepFn
    #: How to print it: the step, then each transform.
    text: tuple[str, ...]
    #: What the built-in transforms recorded, those behind closures too.
    settings: Mapping[str, Setting] = attrs.Factory(dict)
    #: No user code runs in it, other than a loss function.
    built_in: bool = False
    #: Whether it calls `grad`, where that is known.
    trains: bool | None = None

    def __call__(self, state: Any, batch: Any) -> tuple[Any, metrics.Metrics]:
        outer = context.current()
        settings = self._inside(outer)
        if outer.call is not None:
            if settings is outer.settings:
                return unpack(self.fn(state, batch))
            with context.Scope(settings, outer.run, outer.call, outer.slice):
                return unpack(self.fn(state, batch))
        run = outer.run if outer.run.active else context.Run()
        with context.Scope(settings, run, context.Call(batch)) as here:
            if (spread := here.get("with_virtual_ranks")) and not run.active:
                return spread.call(self, state, batch)
            with contextlib.nullcontext() if self.built_in else rng.preserved():
                result = enter(self, here, state, batch)
            check_used(here, self)
            return result

    def _inside(self, outer: context.Scope) -> Mapping[str, Setting]:
        new = {}
        for name, setting in self.settings.items():
            known = outer.settings.get(name)
            if known is None:
                if setting.for_run and outer.run.active:
                    raise ValueError(
                        f"{setting.text} is hidden inside a plain function, where the run cannot "
                        "see it. Apply your own transform in ddpfn.compose(step, ...), which "
                        "carries settings across it. To validate, use with_validation."
                    )
                new[name] = setting
                if outer.call is not None:
                    outer.run.hidden[name] = setting
            elif known.origin is not setting.origin and known.value is not None:
                raise _twice(known, setting)
        return {**outer.settings, **new} if new else outer.settings

    def get(self, name: str, default: Any = None) -> Any:
        return context.Scope(self.settings).get(name, default)

    def __repr__(self) -> str:
        return self.text[0] if len(self.text) == 1 else f"compose({', '.join(self.text)})"


def enter(step: Step, here: context.Scope, state: Any, batch: Any) -> tuple[Any, metrics.Metrics]:
    """Run `step` as the outermost one, inside `here`. It leaves the random generators changed."""
    assert here.call is not None
    if not step.built_in:
        states = states_in(state)
        clock = (states[0].seed, sum(s.step for s in states)) if states else (0, 0)
        here.call.clock = clock[1]
        rng.reseed("step", *clock, here.run.idle, here.run.group.rank)
    state, values = unpack(step.fn(state, batch))
    return state, metrics.settle(values, lambda: here.count(batch), "step", here.call.merged)


def _twice(first: Setting, second: Setting) -> ValueError:
    return ValueError(
        f"{second.text} is applied to a step that already has {first.text}. Keep one of them."
    )


def unpack(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise TypeError(
            f"A step must return (state, metrics), but returned a {type(result).__name__}{size}. "
            "Return {} for no metrics. To make a step from a loss, use ddpfn.train_step(loss_fn)."
        )
    if not isinstance(result[1], Mapping):
        raise TypeError(
            "A step must return (state, metrics) with metrics a dict, but they were a "
            f"{type(result[1]).__name__}. Return {{}} for no metrics."
        )
    return result[0], result[1]


def check_used(here: context.Scope, step: Step) -> None:
    """Refuse a transform that had nothing to act on."""
    settings = {**here.run.hidden, **step.settings}
    for names, feature, lack in (
        (NEED_GRAD, "grad", "calls ddpfn.grad"),
        (NEED_MODEL, "model", "calls ddpfn.grad or ddpfn.eval_step"),
        (("with_skip_nonfinite",), "update", "calls apply_gradients"),
    ):
        for name in names:
            if context.Scope(settings).get(name) is not None and feature not in here.run.used:
                raise _unused(settings[name], lack)


def _unused(setting: Setting, lack: str) -> ValueError:
    return ValueError(
        f"{setting.text} would do nothing, because the step never {lack}. Remove it, or build "
        "the step with ddpfn.train_step(loss_fn) or ddpfn.grad(loss_fn)."
    )


def name_of(value: Any) -> str:
    if isinstance(value, Step | Setter):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def as_step(step: Any, where: str) -> Step:
    if isinstance(step, Step):
        return step
    if not callable(step) or isinstance(step, Setter):
        raise TypeError(
            f"{where}: expected a step, (state, batch) -> (state, metrics), got {name_of(step)}."
        )
    return Step(step, (name_of(step),))


@attrs.frozen(repr=False)
class Setter:
    """A built-in transform: it records a setting, and may put `wrap` round the function."""

    setting: Setting
    wrap: Transform | None = None

    def __call__(self, step: StepFn) -> Step:
        inner, new = as_step(step, self.setting.text), self.setting
        if new.name in inner.settings:
            raise _twice(inner.settings[new.name], new)
        if new.name in NEED_GRAD and inner.trains is False:
            raise _unused(new, "calls ddpfn.grad")
        return attrs.evolve(
            inner,
            fn=inner.fn if self.wrap is None else self.wrap(inner.fn),
            text=(*inner.text, new.text),
            settings={**inner.settings, new.name: new},
        )

    def __repr__(self) -> str:
        return self.setting.text


def compose(step: StepFn, *transforms: Transform) -> Step:
    """Apply transforms to a step. The first is innermost.

    A transform is any function `step -> step`. The settings of built-in transforms are carried
    across your own, so either kind can stand anywhere.

    Examples:
        >>> compose(ddpfn.train_step(loss_fn), ddpfn.with_no_sync(4))
        compose(train_step(loss_fn), with_no_sync(4))
    """
    result = as_step(step, "compose")
    for transform in transforms:
        name = name_of(transform)
        if not callable(transform):
            raise TypeError(f"compose: expected a transform, step -> step, got a {name}.")
        if str(getattr(transform, "__module__", "")).startswith("ddpfn.transforms"):
            raise TypeError(f"compose: {name} makes a transform when called. Write {name}(...).")
        made = as_step(transform(result), f"compose: the result of {name}")
        for key in result.settings.keys() & made.settings.keys():
            if result.settings[key] is not made.settings[key]:
                raise _twice(result.settings[key], made.settings[key])
        settings = {**result.settings, **made.settings}
        result = attrs.evolve(made, text=(*result.text, name), settings=settings)
    return result
