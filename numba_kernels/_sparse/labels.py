"""From the labels in a file to the numbers of vertices."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from .headings import MISSING, WAY_OUT
from .text import is_undecoded

# Spreadsheets and pandas write 7 as 7.0, np.savetxt as 7.0e+00, and R writes 100000 as 1e+05.
_WHOLE = re.compile(r"[+-]?[0-9]+(\.0*|(\.[0-9]*)?[eE][+-][0-9]{1,3})?")
_USUAL = re.compile(r"(0|-?[1-9][0-9]*)(\.0?|(\.[0-9]*)?[eE][+-][0-9]+)?")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-][0-9]+)?")
_NO_VERTEX = MISSING | {"total", "sum", "end", "eof", "inf", "-inf"}
_RARE = 0.05  # of the lines: text in so few is taken for damage


def numbered(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the inverse, which would take longer than all the rest. It overwrites `ids`."""
    bits, lowest = len(ids).bit_length(), int(ids.min(initial=0))
    if (span := int(ids.max(initial=0)) - lowest + 1) >= 2 ** (63 - bits):
        return np.unique(ids, return_inverse=True)
    ids -= lowest
    if span <= 2 * len(ids):
        (occurs := np.zeros(span, bool))[ids] = True
        return np.flatnonzero(occurs) + lowest, (np.cumsum(occurs, dtype=np.int32) - 1).take(ids)
    # With its place in the low bits of each id, a plain sort will do.
    ids <<= bits
    ids |= (places := np.arange(len(ids)))
    ids.sort()
    np.bitwise_and(ids, 2**bits - 1, out=places)
    ids >>= bits
    vertices, firsts = np.empty(len(ids), np.int32), np.flatnonzero(is_new(ids))
    vertices[places] = np.arange(len(firsts), dtype=np.int32).repeat(np.diff(firsts, append=len(ids)))
    return ids[firsts] + lowest, vertices


def is_new(keys: np.ndarray) -> np.ndarray:
    """Where sorted keys differ from the one before."""
    return np.r_[True, keys[1:] != keys[:-1]][: len(keys)]


def _whole(label: str) -> int | None:
    if not (match := _WHOLE.fullmatch(label)):
        return None
    number = Decimal(label) if match[1] else int(label)
    return int(number) if number == int(number) else None


def _has_lost_digits(label: str) -> bool:
    """As `%g` writes 1234567, and a spreadsheet an id of 12 digits."""
    if "e" not in label.lower():
        return False
    _, digits, exponent = (number := Decimal(label)).as_tuple()
    return int(exponent) > 0 and (len(digits) >= 6 or ("E" in label and number >= 10**11))


def vertices_of(
    spellings: list[str], ends: np.ndarray, error: Callable[[int, str], ValueError], guesses: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, and each end's vertex. `ends` counts in `spellings`, which are all different.

    `error(edge, message)` puts that edge's line in the place of `{}`.
    """

    def refuse_any(condition: Callable[[str], Any], message: str) -> None:
        if (wrong := np.fromiter(map(bool, map(condition, names)), bool, len(names))).any():
            raise error(int(wrong[ends].argmax()) // 2, message)

    names = [spelling.strip().lstrip("\ufeff") for spelling in spellings]
    if is_undecoded(joined := "".join(names)):
        refuse_any(is_undecoded, "{} has a label that is not UTF-8; say which encoding= the file has")
    if guesses and " #" in joined:
        known = set(names := [re.sub(r"^([-+.0-9]+)\s+#.*", r"\1", name) for name in names])
        refuse_any(
            lambda x: " # " in x and x.partition(" # ")[0] in known, f"{{}} may end in a comment; {WAY_OUT}"
        )

    values: Any = list(map(_whole, names))
    if texts := [name for name, value in zip(names, values, strict=True) if value is None]:
        if all(map(_NUMBER.fullmatch, texts)):
            refuse_any(lambda name: _whole(name) is None, "a vertex is a fraction, in {}; see columns=")
        if guesses and _is_damage(texts, np.array([value is None for value in values])[ends].reshape(-1, 2)):
            refuse_any(
                lambda name: _whole(name) is None, f"{{}} has text where other lines have numbers; {WAY_OUT}"
            )
        values = names
    else:
        refuse_any(
            _has_lost_digits, "{} has a vertex in a notation that has lost digits; save the ids in full"
        )
        # 7 and 7.0 are one id in two notations, but 7 and 007 may be two codes.
        codes = {value if _USUAL.fullmatch(name) else name for name, value in zip(names, values, strict=True)}
        values = names if len(codes) > len(set(values)) else values

    if values is names:
        dtype: Any = np.dtypes.StringDType()
    else:
        dtype = np.int64 if all(-(2**63) <= value < 2**63 for value in values) else object
    labels, ranks = np.unique(np.array(values, dtype), return_inverse=True)
    return labels, ranks.astype(np.int32).take(ends)


def _is_damage(texts: list[str], is_text: np.ndarray) -> bool:
    """Text among numbers would silently turn every label into a name. `is_text` is for each edge's ends."""
    lines: Any = is_text.any(1)
    are_gaps = all(text.lower() in _NO_VERTEX or text.isdecimal() for text in texts)
    are_units = len(lines) > 2 and is_text[0].all() and lines.sum() == 1
    return bool(not lines.all() and (lines.mean() <= _RARE or are_gaps or are_units))
