"""Transforms that act between steps."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor

from ddpfn import metrics
from ddpfn.core.hook import BEST, Hook, Moment
from ddpfn.core.settings import Scope, Settings
from ddpfn.run import preflight
from ddpfn.state import walks
from ddpfn.state.state import TrainState, in_mode
from ddpfn.state.walks import map_states, template_of
from ddpfn.step import BuiltIn, StepFn, Transform, as_step, name_of
from ddpfn.util import arguments, tree


def _adding(hook: Hook) -> BuiltIn:
    def change(settings: Settings) -> Settings:
        return attrs.evolve(settings, hooks=(hook, *settings.hooks))

    return BuiltIn(hook.text, change, None if hook.users_fn else hook.key, Scope.RUN)


def with_hook(
    fn: Callable[[Any, Moment], Any], *, every: int | str | None = None, on: str | None = None
) -> Transform:
    """Call `fn(state, moment)` on every rank, between steps. It returns a new state, or None.

    Args:
        fn: It may keep the state that it is given. See `Moment` for what else it can do.
        every: A number of steps, or `"epoch"`, which is the default.
        on: Instead, a metric: call `fn` when an epoch or a validation gives it a new value.

    Examples:
        >>> def stop_when_good(state, moment):
        ...     if moment.metrics["loss"] < 0.01:
        ...         moment.stop()
        >>> with_hook(stop_when_good, every=10)
        with_hook(stop_when_good)
    """
    arguments.function("with_hook", "fn", fn)
    if on is not None and every is not None:
        raise ValueError("with_hook: give every= or on=, not both.")
    if on is None:
        every = arguments.period("with_hook", "epoch" if every is None else every)
    text = f"with_hook({name_of(fn)})"

    def call(state: Any, moment: Moment) -> Any:
        if (changed := fn(walks.exposed(state), moment)) is not None:
            _check_is_state(changed, state, text)
        return walks.exposed(changed)

    return _adding(Hook(call, text, text, every, on, users_fn=fn))


def _check_is_state(new: Any, old: Any, text: str) -> None:
    """A lambda returns whatever its last call does, such as the count from `file.write`."""
    kinds = (TrainState, Tensor, Mapping, list | tuple)
    same_kind = all(isinstance(new, kind) == isinstance(old, kind) for kind in kinds)
    before, after = (
        {path for path, leaf in tree.leaves(one) if isinstance(leaf, TrainState | Tensor)}
        for one in (old, new)
    )
    if before and (not same_kind or before.isdisjoint(after)):
        raise TypeError(
            f"{text} returned a {type(new).__name__} that is not a state like the "
            f"{type(old).__name__} that it was given. Return a new state, or None to keep it."
        )


def with_validation(
    step: StepFn, *, every: int | str = "epoch", prefix: str = "val_", at_start: bool = False
) -> Transform:
    """Evaluate the state during training, and log the global values as `"val_loss"` and so on.

    Args:
        step: An evaluation step with its own data, and no state.
        every: A number of steps, or `"epoch"`.
        prefix: Put before each metric's name. Two validations need two prefixes.
        at_start: Also evaluate before the first step, for `Result.initial` and a log row of step
            0. No hook acts on those values.
    """
    inner = as_step(step, "with_validation")
    preflight.check_evaluation(inner, "with_validation")

    def validate(state: Any, moment: Moment) -> None:
        values = metrics.by_text(moment.evaluate(inner, state), "with_validation")
        moment.log({f"{prefix}{name}": value for name, value in values.items()})

    every = arguments.period("with_validation", every)
    text = f"with_validation({inner!r}, prefix={prefix!r})"
    key = f"with_validation {prefix}"
    first = arguments.flag("with_validation", "at_start", at_start)
    return _adding(Hook(validate, key, text, every, measures=True, validates=inner, at_start=first))


def _improves(where: str, metric: str, mode: str | None, least: float) -> Callable[[Moment], bool]:
    """A function that says whether the metric has a new best value, and remembers it."""
    if not isinstance(metric, str):
        raise TypeError(f'{where}: metric must be a name, such as "val_loss", got {metric!r}.')
    if mode is None and "loss" not in metric.lower():
        raise ValueError(f'{where}: say which way {metric!r} improves, with mode="min" or "max".')
    mode = "min" if mode is None else mode
    arguments.one_of(where, "mode", mode, "min", "max")
    sign = 1 if mode == "min" else -1

    def improves(moment: Moment) -> bool:
        if moment.memory.get("of") != [metric, mode]:  # A resumed run may watch another.
            moment.memory.clear()
            moment.memory.update(of=[metric, mode], best=sign * math.inf)
        value = float(moment.metrics[metric])
        better = sign * value < sign * moment.memory["best"] - least
        if better:
            moment.memory["best"] = value
        return better

    return improves


def with_early_stopping(
    metric: str = "val_loss", *, patience: int = 3, mode: str | None = None, min_delta: float = 0.0
) -> Transform:
    """End the run, on all ranks, when a metric has stopped improving. NaN is no improvement.

    Args:
        metric: One from validation, or a training metric, which is read at each epoch's end.
        patience: End after this many values in a row that are no better than the best.
        mode: `"min"` if lower is better, else `"max"`. It may be left out for a loss.
        min_delta: How much better than the best a value must be.
    """
    least = arguments.finite("with_early_stopping", "min_delta", min_delta)
    improves = _improves("with_early_stopping", metric, mode, least)
    patience = arguments.whole("with_early_stopping", "patience", patience)

    def watch(state: Any, moment: Moment) -> None:
        moment.memory["waited"] = 0 if improves(moment) else moment.memory.get("waited", 0) + 1
        if moment.memory["waited"] >= patience:
            moment.stop()

    text = f"with_early_stopping({metric!r}, patience={patience})"
    return _adding(Hook(watch, "with_early_stopping", text, on=metric))


def with_best_state(metric: str = "val_loss", *, mode: str | None = None) -> Transform:
    """Keep the state at which a metric was best, as `Result.best_state` and in checkpoints.

    Args:
        metric: One from validation, or a training metric, which is read at each epoch's end.
        mode: `"min"` if lower is better, else `"max"`. It may be left out for a loss.
    """
    improves = _improves("with_best_state", metric, mode, 0.0)

    def keep(state: Any, moment: Moment) -> None:
        if improves(moment):
            moment.memory.pop("state", None)
            evaluated = map_states(lambda one: in_mode(one, "eval"), state)
            moment.memory["state"] = walks.copy_on_host(evaluated)

    return _adding(Hook(keep, BEST, f"with_best_state({metric!r})", on=metric))


def with_schedule(metric: str | None = None) -> Transform:
    """Step the scheduler at each epoch's end, or at each value of a metric, not at each update.

    Args:
        metric: What `ReduceLROnPlateau` watches, such as `"val_loss"`.
    """

    def advance(state: Any, moment: Moment) -> Any:
        value = None if metric is None else float(moment.metrics[metric])
        return map_states(
            lambda one: one.step_scheduler(value) if template_of(one).schedulers else one, state
        )

    text = f"with_schedule({'' if metric is None else repr(metric)})"
    every = "epoch" if metric is None else None
    plain = _adding(hook := Hook(advance, "with_schedule", text, every, metric))
    return attrs.evolve(plain, change=lambda s: attrs.evolve(plain.change(s), schedule=hook))
