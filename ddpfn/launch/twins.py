"""Tell when a rank has two copies of a module's global, and a run has changed only one.

The rank's own import has one. The other is in the step's pickle: an object that the script took
with `from settings import schedule`, or a global that one of the module's lambdas or inner
functions names. Neither copy can replace the other, since code may compare its own with `is`.
"""

import contextlib
import dis
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any

import attrs

from ddpfn.launch import fingerprint, inherit, reach
from ddpfn.launch.reach import Place, is_users
from ddpfn.util import tree


@attrs.frozen
class Search:
    """The caller's side. It is pickled after the survey, and arrives as `Twins`."""

    _survey: inherit.Survey

    def __reduce__(self) -> Any:
        met, values = self._survey.met, self._survey.values
        sent = {p: value for p, value in values.items() if id(value) in met and is_users(p[0])}
        return Twins, (sent, self._survey.code())


@attrs.frozen
class Twins:
    #: The pickle's copies of objects that a module has too.
    _objects: dict[Place, Any]
    #: The pickle's functions, classes and modules.
    _code: list[Any]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # For each place, a dict that has the pickle's copy under the place's last name.
        holders = {place: {place[-1]: value} for place, value in self._objects.items()}
        for fn in self._code:
            module = reach.home(fn)
            users = type(fn) is types.FunctionType and module != "__main__" and is_users(module)
            if users and fn.__globals__ is not vars(sys.modules[module]):
                holders |= {(module, name): fn.__globals__ for name in fn.__globals__}
        before = {place: _looks(place, holder) for place, holder in holders.items()}
        yield
        for place, (own, copy) in before.items():
            # What starts as None is filled on first use, by each side for itself.
            alike = [key for key, text in own.items() if text == copy.get(key) != "None"]
            now, now_copy = _looks(place, holders[place])
            apart = [key for key in alike if now.get(key) != now_copy.get(key)]
            changed = any(now.get(key) != own[key] for key in apart)
            if changed or (apart and self._is_read_in_module(*place[:2])):
                warnings.warn(
                    f"A rank has two copies of {'.'.join(place)}, one in its "
                    "module and one that came with the step. The run changed only one, so the "
                    "result may differ from that of one process. Keep values that change in a "
                    "global dict or dataclass, of which a rank has one copy.",
                    stacklevel=1,
                )

    def _is_read_in_module(self, module: str, name: str) -> bool:
        """Whether the step can read the module's own copy: from inside, or as its attribute."""
        for fn in reach.Reach(self._code).functions():
            inside = fn.__globals__ is vars(sys.modules[module])
            ways = ["LOAD_GLOBAL"] if inside else ["LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"]
            if is_users(reach.home(fn)) and _uses(fn.__code__, name, ways):
                return True
        return False


def _uses(code: types.CodeType, name: str, ways: list[str]) -> bool:
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    here = any(i.opname in ways and i.argval == name for i in dis.get_instructions(code))
    return here or any(_uses(one, name, ways) for one in inner)


def _looks(place: Place, holder: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Fingerprints of each copy and of its attributes, too shallow for a cache to show."""

    def look(value: Any) -> dict[str, str]:
        parts = tree.attributes(value) if reach.is_opened(value, place) else {}
        return {key: fingerprint.glance(part) for key, part in {"": value, **parts}.items()}

    return look(reach.find(place)), look(holder.get(place[-1]))
