"""Infer which directory levels denote splits, classes and patients."""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.listing.annotations import IMAGE_DIRECTORY_NAMES
from keras_fanl_runtime.listing.names import (
    PATIENT_WORDS,
    SPLIT_WORDS,
    format_examples,
    normalize_name,
    parse_number,
    parse_split,
    tokenize,
)

type Levels = tuple[str, ...]  # The directory names from the root to a file


class Role(enum.StrEnum):
    """The meaning of a directory level. `GROUP` is an identifier that may not be a patient's."""

    SPLIT = "split"
    CLASS = "class"
    PATIENT = "patient"
    GROUP = "group"
    IGNORED = "ignored"


ROLE_NAMES = {
    "split": Role.SPLIT,
    "*": Role.IGNORED,
    **dict.fromkeys(("class", "label"), Role.CLASS),
    **dict.fromkeys(("patient", "group"), Role.PATIENT),
}
PATIENT_NAME = re.compile(
    rf"({'|'.join(sorted(PATIENT_WORDS))}|sub|p)[-_ ]?\d.*"
    rf"|({'|'.join(sorted(PATIENT_WORDS))}|sub)[-_ ][a-z]{{1,2}}|tcga-.*"
)
NUMBERED_CLASS_NAME = re.compile(
    r"(class|label|grade|level|stage|type|category|score|gleason|bi-?rads|isup|kl)[-_ ]?\d.*"
    r"|\d{1,3}[-_. ]+[^\W\d_]{3}\D*"
)
# Parts of a download, which are never classes.
PACKAGE_NAME = re.compile(r"(.*[-_ ])?(images?|imgs?|part|batch|shard|chunk|fold|subset)[-_ ]?\d+")
# Acquisition parameters, which are classes only if no other level can be.
ACQUISITION_NAME = re.compile(
    r"\d+([.,]\d+)? ?(x|×|px|mm|um|µm|t)|[x×]\d+|\d+x\d+(x\d+)?|(19|20)\d\d-?[01]\d-?[0-3]\d"
    r"|(batch|part|set|site|cent(er|re)|hospital|scanner|mag|magnification|zoom"
    r"|visit|day|week|ses|session|view)([-_ ]?\d+x?|[-_ ][a-z])"
    r"|axial|coronal|sagittal|frontal|lateral|ap|pa|cc|mlo|left|right|l|r|od|os|anat"
    r"|t1w?|t2w?|t1ce|t1c|flair|dwi|adc|originals?|augmented|raw|processed|cropped|resized"
)
OUTCOME_WORDS = frozenset(
    {"benign", "malignant", "normal", "abnormal", "healthy", "positive", "negative", "pos", "neg"}
    | {"tumor", "tumour", "cancer", "control", "diseased"}
)
# In `study1_positive`, the number counts one patient's studies.
STUDY_PREFIX = re.compile(r"^(study|series|exam|visit)\d+[-_ ](?=[^\W\d])", re.IGNORECASE)
MAX_NUMBERED_CLASSES = 10
MIN_IDENTIFIERS = 5
MIN_PERSON_NAMES = 20


@dataclass(eq=False)
class Level:
    """One directory level. `values` has the normalised name for each directory with files."""

    index: int
    values: list[str | None]
    examples: str

    @cached_property
    def names(self) -> set[str]:
        """The distinct names."""
        return {value for value in self.values if value is not None}

    @cached_property
    def has_patient_names(self) -> bool:
        """Whether the names are like `patient7` or `p017`."""
        return self._holds_for_most(PATIENT_NAME.fullmatch)

    @cached_property
    def is_packaging(self) -> bool:
        """Whether the names are like `images_001`, or the sole name is like `train_images`."""
        if len(self.names) == 1 and parse_split(min(self.names)) is not None:
            return True
        return all(map(PACKAGE_NAME.fullmatch, self.names))

    @cached_property
    def is_acquisition(self) -> bool:
        """Whether the names are magnifications, views, batches, years or the like."""
        are_years = all(re.fullmatch(r"199\d|20[0-3]\d", name) for name in self.names)
        is_short = len(self.names) < MIN_PERSON_NAMES
        return (are_years and is_short) or all(map(ACQUISITION_NAME.fullmatch, self.names))

    @cached_property
    def has_identifiers(self) -> bool:
        """Whether the names contain digits, other than as in `grade 2` or `01_tumor`."""
        return self._holds_for_most(
            lambda name: re.search(r"\d", name) and not NUMBERED_CLASS_NAME.fullmatch(name)
        )

    @cached_property
    def has_outcomes(self) -> bool:
        """Whether a name is a common outcome, such as `benign`."""
        return not self.has_identifiers and not OUTCOME_WORDS.isdisjoint(self.names)

    def determines_level(self, other: Level) -> bool:
        """Return whether each name of this level occurs with a single name of `other`."""
        pairs = {pair for pair in zip(self.values, other.values, strict=True) if pair[0]}
        return len(pairs) == len(self.names)

    def _holds_for_most(self, predicate: Callable[[str], object]) -> bool:
        return sum(bool(predicate(name)) for name in self.names) >= 0.8 * len(self.names)


def parse_layout(layout: str) -> list[Role]:
    """Return the roles in a layout such as `class/*/patient`, which may end in `image`.

    Raises:
        InputError: If a role is unknown, `class` is missing, or `split` is repeated.
    """
    names = [name.strip() for name in re.split(r"[/\\]", layout.lower().strip("/\\ "))]
    if names[-1] in ("image", "file"):
        del names[-1]
    roles = [ROLE_NAMES[name] for name in names if name in ROLE_NAMES]
    if len(roles) < len(names) or Role.CLASS not in roles or roles.count(Role.SPLIT) > 1:
        raise InputError(
            "`layout` must name each directory level as split, class, patient or *, as in "
            f"class/*/patient, and include class. Received: layout={layout!r}"
        )
    return roles


def simplify_levels(levels: Levels) -> Levels:
    """Remove names such as `images`, and the repetition that extracting an archive causes."""
    kept: list[str] = []
    for name in levels:
        is_repeated = kept and name.lower() == kept[-1].lower() and parse_number(name) is None
        if not is_repeated and name.lower() not in IMAGE_DIRECTORY_NAMES:
            kept.append(name)
    return tuple(kept)


def get_levels(directories: Sequence[Levels]) -> list[Level]:
    """Transpose `directories` into one `Level` for each depth."""
    levels = []
    for index in range(max(map(len, directories))):
        names = [names[index] if index < len(names) else None for names in directories]
        values = [name and normalize_name(STUDY_PREFIX.sub("", name)) for name in names]
        levels.append(Level(index, values, format_examples(dict.fromkeys(filter(None, names)))))
    return levels


def infer_roles(levels: list[Level]) -> list[Role] | None:
    """Return the role of each level, or `None` if the evidence is missing or ambiguous.

    Raises:
        InputError: If a level mixes splits with other directories.
    """
    roles = [Role.IGNORED] * len(levels)
    if split_level := next(filter(_is_split_level, levels), None):
        roles[split_level.index] = Role.SPLIT
    remaining = [level for level in levels if level is not split_level and not level.is_packaging]
    varying = [level for level in remaining if len(level.names) > 1]
    solutions = []
    for class_level in _get_class_candidates(remaining, varying):
        others = [level for level in varying if level is not class_level]
        if (assignment := _assign_other_levels(class_level, others)) is not None:
            solutions.append((class_level, assignment))
    if not solutions:
        return None
    class_level, assignment = solutions[0]
    if not all(_are_equivalent(class_level, level) for level, _ in solutions):
        return None
    assignment[class_level.index] = Role.CLASS
    return [assignment.get(index, role) for index, role in enumerate(roles)]


def _is_split_level(level: Level) -> bool:
    if len(level.names) == 1:  # A sole name such as `train_images` may describe anything.
        return level.names <= SPLIT_WORDS.keys()
    others = sorted(name for name in level.names if parse_split(name) is None)
    if not others:
        splits = set(map(parse_split, level.names))
        return len(splits) > 1 or bool(level.names & SPLIT_WORDS.keys())
    if level.names & {"train", "training"} or (level.index == 0 and level.names & {"test", "val"}):
        raise InputError(
            f"directory level {level.index + 1} mixes split directories with others: "
            f"{format_examples(others)}. Move those, or set --layout if none is a split."
        )
    return False


def _get_class_candidates(levels: list[Level], varying: list[Level]) -> list[Level]:
    """Return the levels that can hold the classes, from the most plausible kind of level."""
    # A level that most directories lack cannot label the files.
    usable = [level for level in varying if level.values.count(None) <= len(level.values) / 2]
    named = [level for level in usable if not _has_evident_patients(level)]
    plausible = [
        level
        for level in named
        if not level.is_acquisition
        and (not level.has_identifiers or len(level.names) <= MAX_NUMBERED_CLASSES)
    ]
    complete = [level for level in plausible if None not in level.values]
    outcomes = [level for level in plausible if level.has_outcomes]
    constant = [level for level in levels if len(level.names) == 1 and None not in level.values]
    if len(outcomes) == 1 and (None not in outcomes[0].values or not complete):
        return outcomes
    if constant and constant[-1].has_outcomes and not plausible:
        return constant[-1:]
    if complete or plausible:
        return complete or plausible
    if len(named) == 1:
        return named
    if not varying:
        return [level for level in levels if level.names][-1:]
    # Data of a single class is valid for evaluation.
    return [level for level in constant if level.index < varying[0].index][-1:]


def _has_evident_patients(level: Level) -> bool:
    """Return whether the names alone show that `level` cannot hold classes."""
    if level.has_patient_names:
        is_abbreviated = all(re.match(r"pt?\d", name) for name in level.names)  # As in pT1
        return not is_abbreviated or len(level.names) >= MIN_IDENTIFIERS
    long_numbers = [name for name in level.names if re.fullmatch(r"[\d.]{4,}", name)]
    return len(long_numbers) == len(level.names) >= MIN_PERSON_NAMES


def _assign_other_levels(class_level: Level, others: list[Level]) -> dict[int, Role] | None:
    """Return the patient level's role by its index, or `None` if a level is unexplained."""
    identifying = [level for level in others if _identifies_patients(level, class_level)]
    named = [level for level in identifying if level.has_patient_names]
    patient_level = next(iter(named or identifying), None)
    for level in others:
        if level in identifying or level.is_acquisition or _are_equivalent(level, class_level):
            continue
        # Studies and series of a patient. In `site/patient/{0,1}` the numbers may be labels.
        is_in_patient = patient_level and class_level.index < patient_level.index < level.index
        if is_in_patient and level.has_identifiers and level.names != {"0", "1"}:
            continue
        # Beside an outcome, a level is an organ or a subtype unless it could name patients.
        is_crossed = not level.determines_level(class_level) and not level.has_identifiers
        if class_level.has_outcomes and (patient_level or is_crossed):
            continue
        if not _is_container(level, class_level):
            return None
    if patient_level is None:
        return {}
    return {patient_level.index: Role.PATIENT if named else Role.GROUP}


def _identifies_patients(level: Level, class_level: Level) -> bool:
    count = len(level.names)
    if level.has_patient_names:
        return True
    if level.is_acquisition:
        return False
    is_below = level.index > class_level.index
    is_nested = is_below and level.determines_level(class_level)
    if not level.has_identifiers:
        return is_nested and count >= MIN_PERSON_NAMES
    if is_nested:
        return count > len(class_level.names)
    # A few small numbers above the classes may themselves be grades.
    are_small = all(len(name) <= 2 for name in level.names)
    return count > MAX_NUMBERED_CLASSES if are_small and not is_below else count >= MIN_IDENTIFIERS


def _are_equivalent(first: Level, second: Level) -> bool:
    return len(first.names) == len(second.names) and first.determines_level(second)


def _is_container(level: Level, class_level: Level) -> bool:
    """Return whether the class names extend their parents', as in `lung_images/lung_aca`."""
    if level.index > class_level.index or len(class_level.names) >= MIN_PERSON_NAMES:
        return False
    pairs = set(zip(level.values, class_level.values, strict=True))
    return all(
        parent and child and tokenize(parent)[:1] == tokenize(child)[:1] for parent, child in pairs
    )
