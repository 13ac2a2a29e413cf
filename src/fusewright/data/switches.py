"""The ways in which data says that a turn or a record is not to be learned. A turn stays as context."""

from typing import Any

from fusewright.data.json_values import parsed
from fusewright.data.names import fold
from fusewright.runtime.errors import DataError

_ON = frozenset("weight sample_weight loss_weight train training trainable loss loss_mask learn enabled".split())
_VERDICTS = frozenset("label kto_tag is_correct correct".split())
"""True or false here judges the answer. A number may as well be a class."""
_OFF = frozenset("mask masked skip ignore disabled deleted exclude".split())
PLAIN_SWITCHES = _ON | _OFF
SWITCHES = PLAIN_SWITCHES | _VERDICTS
_WORDS: dict[str, bool] = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}


def setting(value: Any) -> bool | float | None:
    """CSV has only strings."""
    if not isinstance(value, str):
        return value if isinstance(value, (int, float)) and value == value else None
    try:
        return _WORDS.get(word) if (word := value[:400].strip().lower()).isalpha() else float(word)
    except ValueError:
        return None


def switched_off(where: str, fields: dict[str, Any]) -> str | None:
    """The name of the field that says so. A weight that cannot be honoured raises."""
    for name, value in fields.items():
        if (key := fold(name)) in PLAIN_SWITCHES and isinstance(parsed(value), list):
            raise DataError(f"{where}: {name!r} is a list; to switch a turn off, give its message a 'weight' of 0")
        if key not in SWITCHES or (state := setting(value)) is None:
            continue
        if key in _ON and state not in (0, 1):
            raise DataError(f"{where}: {name!r} is {value!r:.40}, but an answer counts whole or not at all; use 0 or 1")
        if state == (1 if key in _OFF else 0):
            return name
    return None
