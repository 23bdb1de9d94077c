"""Recognise splits and identifiers in the names of directories, columns and values."""

import re
import unicodedata
from collections.abc import Collection

from keras_fanl_runtime.listing.splits import TEST, TRAIN, VAL

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "valset"), VAL),
    **dict.fromkeys(("test", "testing", "holdout", "testset"), TEST),
}
PATIENT_WORDS = frozenset(
    {"patient", "subject", "case", "participant", "person", "donor", "individual", "animal"}
    | {"mouse", "pid", "mrn", "pat", "pt", "subj"}
)
TOKEN = re.compile(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
NUMBER = re.compile(r"[-+−]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]\d+)?")


def tokenize(name: str) -> list[str]:
    """Return the lower-case words and numbers of `name`, which may be in camel case."""
    return [token.casefold() for token in TOKEN.findall(name)]


def parse_split(name: str) -> int | None:
    """Return the split index of a name such as `Training` or `test_set`, or `None`."""
    tokens = tokenize(name.casefold()) + tokenize(name)
    splits = {SPLIT_WORDS[token] for token in tokens if token in SPLIT_WORDS}
    if splits == {TRAIN, VAL}:  # The pool from which both are drawn
        return TRAIN
    return splits.pop() if len(splits) == 1 else None


def format_examples(values: Collection[str], limit: int = 4) -> str:
    """Join the first `limit` of `values` with commas, and an ellipsis if there are more."""
    examples = [value for value, _ in zip(values, range(limit), strict=False)]
    return ", ".join([*examples, "..."] if len(values) > limit else examples)


def normalize_name(name: str) -> str:
    """Return `name` with normalised letter case, whitespace and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def parse_number(text: str) -> float | None:
    """Return the value of `text`, which may have a decimal comma, or `None` if it has none."""
    return float(text.replace(",", ".").replace("−", "-")) if NUMBER.fullmatch(text) else None
