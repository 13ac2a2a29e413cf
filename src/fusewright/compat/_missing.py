"""Makes a name or a submodule that an adapter package lacks fail with advice, in the error that Python would raise.

Python gives no hook for that. It replaces the message of an `AttributeError` under `from m import name`, and asks the
same finders for `import` as for `find_spec`, which must not raise. So both hooks here look at their caller. If they do
not recognise it, Python's own error stands.
"""

import dis
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

_MOST_LISTED = 8


def explain_missing(package: str, library: str, advice: Mapping[str, str]) -> None:
    """Call it last in the package's `__init__`. It imports every submodule.

    Args:
        library: the import name of what the package stands in for.
        advice: what to use instead, by a pattern that is searched for in the path below the package. The first counts.
    """
    root = sys.modules[package]
    names = [found.name for found in pkgutil.walk_packages(root.__path__, f"{package}.") if "._" not in found.name]
    modules = [root, *map(importlib.import_module, names)]
    adviser = _Adviser(package, library, advice, modules)
    for module in modules:
        vars(module)["__getattr__"] = adviser.getattr_of(module)
        vars(module).setdefault("__path__", [])  # a file here may be a package there, and only a package asks finders
    sys.meta_path.append(adviser)


class _Adviser:
    def __init__(self, package: str, library: str, advice: Mapping[str, str], modules: Sequence[ModuleType]) -> None:
        self._package, self._library, self._advice = package, library, advice
        self._exports = {module.__name__: getattr(module, "__all__", ()) for module in modules}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        """As the last finder, it is asked only for what no other has found."""
        if name.rpartition(".")[0] in self._exports and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(self._message(name), name=name)

    def getattr_of(self, module: ModuleType) -> Callable[[str], Any]:
        """The module's own `__getattr__`, if it has one, still serves the names in its `__all__`."""
        own = vars(module).get("__getattr__")

        def __getattr__(name: str) -> Any:
            if own and name in vars(module).get("__all__", ()):
                return own(name)
            message, caller = self._message(f"{module.__name__}.{name}"), sys._getframe(1)
            if caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
                raise ImportError(message, name=module.__name__, path=module.__file__)
            raise AttributeError(message, name=name, obj=module)

        return __getattr__

    def _message(self, missing: str) -> str:
        path = missing.removeprefix(f"{self._package}.")
        return f"{self._package} lacks {path!r}. {self._remedy(missing, path)}"

    def _remedy(self, missing: str, path: str) -> str:
        parent, _, name = missing.rpartition(".")
        if homes := [
            module
            for module, exports in self._exports.items()
            if name in exports and f"{module}.{name}" not in self._exports
        ]:
            return f"Import {name} from {' or '.join(homes)}"
        if advice := next((text for pattern, text in self._advice.items() if re.search(pattern, path)), None):
            return advice
        exports = self._exports[parent]
        listed = f"{parent} has {', '.join(exports)}. " if 0 < len(exports) <= _MOST_LISTED else ""
        return f"{listed}If {self._library} has what you need, install it too and import that one name from it"
