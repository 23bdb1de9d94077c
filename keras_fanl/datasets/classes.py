"""Encode class names as labels, in a meaningful order."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
from natsort import natsort_keygen

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.names import normalize_name, parse_number
from keras_fanl_runtime.tasks import Task

# Each scale lists patterns for its grades, lowest first. A name must match exactly one.
ABSENT = r"^(normal|healthy|none|absent|negative|no|non|nondemented)\b"
GRADE_SCALES = (
    (
        ABSENT,
        r"^(very ?mild|minimal|doubtful|trace|slight)",
        r"^mild(?!.*(moderate|severe))",
        r"^moderate(?!.*severe)",
        r"^severe",
        r"^(very ?severe|proliferat|pdr$)",
    ),
    (ABSENT, r"^low\b", r"^(medium|intermediate|moderate)\b", r"^high\b"),
    tuple(
        rf"^((grade|stage|type|class) )?{numeral}$"
        for numeral in ("0", "i", "ii", "iii", "iv", "v")
    ),
)
get_natural_key = natsort_keygen()


def encode_labels(
    labels: Sequence[str], class_order: Sequence[str] | None, task: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Encode N class names. Names that are equal after `normalize_name` are one class.

    Args:
        labels: The class name of each sample.
        class_order: The requested order of the classes, or `None` for `sort_classes`.
        task: The requested task.

    Returns:
        Class indices of shape (N,), and each class's most frequent spelling in label order.

    Raises:
        InputError: If two names are the same number, or the order cannot be determined.
    """
    counts = Counter(labels)
    keys = {label: normalize_name(label) for label in counts}
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(keys[label], unicodedata.normalize("NFC", label.strip()))
    names = list(spellings.values())
    _check_distinct_numbers(names)
    order = apply_class_order(names, class_order) if class_order else sort_classes(names, task)
    indices = {normalize_name(names[old]): new for new, old in enumerate(order)}
    encoded = np.array([indices[keys[label]] for label in labels], np.int64)
    return encoded, tuple(names[index] for index in order)


def sort_classes(names: Sequence[str], task: str | None = None) -> list[int]:
    """Return the indices that sort `names`: by value, by a known scale, or naturally.

    Raises:
        InputError: If `task` is ordinal and the names do not determine an order.
    """
    keys = [normalize_name(name) for name in names]
    ranks = _rank_by_number(keys)
    # In a binary task the second class is the positive one, whatever scale the names are from.
    if ranks is None and (task == Task.ORDINAL or len(names) > 2):
        ranks = _rank_by_scale(keys)
    if ranks is not None:
        return sorted(range(len(keys)), key=ranks.__getitem__)
    order = sorted(range(len(keys)), key=lambda index: (get_natural_key(keys[index]), keys[index]))
    if task == Task.ORDINAL and not _is_numbered(keys):
        raise InputError(
            "The class names do not determine the order of the grades. Set `class_order` "
            f"(--class-order), lowest grade first. Received: {', '.join(names[i] for i in order)}"
        )
    return order


def apply_class_order(names: Sequence[str], class_order: Sequence[str]) -> list[int]:
    """Return the indices that put `names` in `class_order`, which may have further names.

    Raises:
        InputError: If `class_order` repeats a name or lacks one of `names`.
    """
    ranks = {_get_class_key(name): rank for rank, name in enumerate(class_order)}
    if len(ranks) < len(class_order) or any(_get_class_key(name) not in ranks for name in names):
        raise InputError(
            f"`class_order` (--class-order) must list each class once: {', '.join(names)}. "
            f"Received: class_order={tuple(class_order)}"
        )
    return sorted(range(len(names)), key=lambda index: ranks[_get_class_key(names[index])])


def _get_class_key(name: str) -> str | float:
    number = parse_number(name)
    return normalize_name(name) if number is None else number


def _check_distinct_numbers(names: Sequence[str]) -> None:
    spellings: dict[str | float, str] = {}
    for name in names:
        if (other := spellings.setdefault(_get_class_key(name), name)) != name:
            raise InputError(f"The labels '{other}' and '{name}' may be one class. Use one form.")


def _rank_by_number(keys: list[str]) -> Sequence[float] | None:
    """Rank numbers, or names such as `grade 2` and `grade 2.5`, after one such as `normal`."""
    values = [value for key in keys if (value := parse_number(key)) is not None]
    if len(values) == len(keys):
        return values
    numbered = [key for key in keys if not re.search(ABSENT, _split_words(key))]
    matches = [re.fullmatch(r"(\D*?)(\d+(?:[.,]\d+)?)", key) for key in numbered]
    prefixes = {match[1] if match else None for match in matches}
    if len(numbered) < max(len(keys) - 1, 2) or len(prefixes) > 1 or None in prefixes:
        return None
    ranks = {match[0]: float(match[2].replace(",", ".")) for match in matches if match}
    return [ranks.get(key, -np.inf) for key in keys]


def _rank_by_scale(keys: list[str]) -> Sequence[float] | None:
    for scale in GRADE_SCALES:
        ranks = [
            next((rank for rank, grade in enumerate(scale) if re.search(grade, words)), -1)
            for words in map(_split_words, keys)
        ]
        if -1 not in ranks and len(set(ranks)) == len(ranks):
            return ranks
    return None


def _is_numbered(keys: list[str]) -> bool:
    """Return whether names such as `1_mild` or `pT1a` have a common prefix and then a number."""
    matches = [re.match(r"(\D*)(\d+[a-z]?)", key) for key in keys]
    parts = {match.groups() for match in matches if match}
    return len(parts) == len(keys) and len({prefix for prefix, _ in parts}) == 1


def _split_words(key: str) -> str:
    return re.sub(r"[\W_]+", " ", key)
