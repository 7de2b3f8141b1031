"""Rename and convert a transformers model's stored weights, as its `from_pretrained` does.

A folder may have a base model's names, older names, or a tensor for each expert where the model
has one for all. The rules are those of transformers. This applies them one tensor at a time.
"""

import collections
import copy
import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from ddpfn.state.copying import on_meta
from ddpfn.state.weight_files import StoredWeight

#: What a converter takes: each weight with the converter's pattern that its name has matched.
_Sources = list[tuple[str, StoredWeight]]


def as_in_the_model(
    model: nn.Module, known: dict[str, Tensor], stored: dict[str, StoredWeight]
) -> dict[str, StoredWeight]:
    """`stored` in the model's own names and shapes. What is not `known` to it keeps its name."""
    is_theirs = hasattr(type(model), "base_model_prefix")
    # Before release 5 it only renames, so a weight that needs that is reported as unused.
    if not (is_theirs and importlib.util.find_spec("transformers.conversion_mapping")):
        return stored
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    skeleton: Any = on_meta(model)
    rules = conversion_mapping.get_model_conversion_mapping(skeleton)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    prefix = skeleton.base_model_prefix
    obsolete = getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or ()
    found, to_convert = {}, collections.defaultdict[str, _Sources](list)
    for key in sorted(stored, key=loading.dot_natural_key):  # Expert 10 comes after expert 9.
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known:
            if not any(re.search(pattern, key) for pattern in obsolete):
                found[key] = stored[key]
        elif pattern is None:
            found[name] = stored[key]
        else:
            to_convert[name].append((pattern, stored[key]))
    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    for name, sources in to_convert.items():
        convert = functools.partial(_convert, by_pattern[sources[0][0]], skeleton, name, sources)
        for target, made in convert(lambda one: torch.empty(one.shape, device="meta")).items():
            read = functools.partial(_read, convert, target)
            found[target] = attrs.evolve(sources[0][1], shape=tuple(made.shape), read=read)
    return found


def _convert(
    converter: Any, model: Any, name: str, sources: _Sources, get: Callable[[StoredWeight], Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)  # It collects its inputs.
    for pattern, weight in sources:
        converter.add_tensor(name, name, pattern, functools.partial(get, weight))
    made = converter.convert(name, model=model, config=model.config)
    return {target: one[0] if isinstance(one, list) else one for target, one in made.items()}


def _read(convert: Callable[..., dict[str, Tensor]], target: str) -> Tensor:
    return convert(lambda weight: weight.read())[target].clone()  # It may be a part of another.
