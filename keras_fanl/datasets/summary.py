"""Summarise how a dataset was read, and warn about properties that affect training."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from tabulate import tabulate

from keras_fanl.datasets.dataset import Dataset
from keras_fanl.datasets.samples import SampleTable
from keras_fanl.datasets.splitting import find_leaks, link_groups
from keras_fanl_runtime.discovery import SkippedFile
from keras_fanl_runtime.tasks import MISSING_LABEL

MIN_CLASS_SIZE = 10
MAX_CLASS_ROWS = 30
MAX_SKIPPED_PER_REASON = 5


def format_dataset_summary(dataset: Dataset) -> str:
    """Return `format_sample_summary` of `dataset`, and its pixel range."""
    low, high = dataset.pixel_range
    summary = format_sample_summary(dataset.tabulate_samples(), abbreviate=True)
    return f"{summary}\nPixel values: {low:.4g} to {high:.4g}"


def format_sample_summary(table: SampleTable, abbreviate: bool = False) -> str:
    """Return the roles, counts, duplicates and skipped files of a dataset as text.

    Args:
        table: The samples.
        abbreviate: Whether to limit the number of classes and skipped files that are listed.
    """
    shape = "×".join(map(str, table.input_shape))
    unit = "patient" if any(table.metadata.patients) else "image"
    title = f"{table.name}: {len(table.labels):,} images of {shape}, {table.task}, split by {unit}"
    sections = [
        title,
        _format_roles(table),
        _format_counts(table, abbreviate),
        _format_split_origins(table),
        _format_duplicates(table),
        _format_skipped(table.provenance.skipped, abbreviate) if table.provenance else "",
    ]
    return "\n".join(filter(None, sections))


def iter_reading_warnings(table: SampleTable) -> Iterator[str]:
    """Yield the decisions to verify, and the duplicates that span splits or labels."""
    if table.provenance:
        yield from table.provenance.warnings
    duplicates = link_groups(table.metadata.fingerprints)
    if pairs := find_leaks(duplicates, table.split_names):
        yield f"{_describe_pairs(table, pairs)} are in two splits, which inflates the metrics."
    label_ids = np.unique(table.labels, axis=0, return_inverse=True)[1].ravel()
    if pairs := find_leaks(duplicates, label_ids):
        yield f"{_describe_pairs(table, pairs)} have different labels."


def iter_dataset_warnings(data: Dataset | SampleTable) -> Iterator[str]:
    """Yield a message for each missing or rare class, missing split and unknown grouping."""
    table = data.tabulate_samples() if isinstance(data, Dataset) else data
    names, counts = np.array(table.class_names, object), _count_classes(table)
    for split, split_counts in counts.items():
        if (is_absent := split_counts == 0).any():
            yield f"The {split} split has no image of: {', '.join(names[is_absent])}."
    if "train" in counts:
        is_rare = (counts["train"] > 0) & (counts["train"] < MIN_CLASS_SIZE)
        if is_rare.any():
            yield f"Fewer than {MIN_CLASS_SIZE} training images of: {', '.join(names[is_rare])}."
    if "test" not in counts:
        yield "There is no test split, so only validation metrics are reported."
    if table.provenance and not any(table.metadata.patients):
        yield "No patient identifiers were found. If a patient has several images, set --group-by."


def _count_classes(table: SampleTable) -> dict[str, np.ndarray]:
    indicators = table.task.to_indicators(table.labels, len(table.class_names))
    return {name: indicators[index].sum(axis=0) for name, index in table.split_indices.items()}


def _format_roles(table: SampleTable) -> str:
    if not table.provenance:
        return ""
    rows = list(table.provenance.roles.items())
    return textwrap.indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  ")


def _format_counts(table: SampleTable, abbreviate: bool) -> str:
    indices = table.split_indices.values()
    counts = np.transpose(list(_count_classes(table).values())).tolist()
    rows = [[name, *row] for name, row in zip(table.class_names, counts, strict=True)]
    if abbreviate and len(rows) > MAX_CLASS_ROWS:
        rows[MAX_CLASS_ROWS:] = [["..."]]
    rows.append(["all images", *map(len, indices)])
    if any(patients := table.metadata.patients):
        rows.append(["patients", *(len(set(patients[index]) - {None}) for index in indices)])
    if (is_missing := table.labels == MISSING_LABEL).any():
        rows.append(["missing labels", *(int(is_missing[index].sum()) for index in indices)])
    headers = ["class", *table.split_indices]
    text = tabulate(rows, headers, "simple", intfmt=",", disable_numparse=[0])
    return textwrap.indent(text, "  ")


def _format_split_origins(table: SampleTable) -> str:
    given = [name for name in table.split_indices if name not in table.generated_splits]
    origins = {"given": given, "generated": table.generated_splits}
    parts = [f"{', '.join(names)} {origin}" for origin, names in origins.items() if names]
    return f"Splits: {'; '.join(parts)}"


def _format_duplicates(table: SampleTable) -> str:
    sizes = [size for size in Counter(table.metadata.fingerprints).values() if size > 1]
    if not sizes:
        return "Duplicates: none"
    leak_count = len(find_leaks(link_groups(table.metadata.fingerprints), table.split_names))
    return (
        f"Duplicates: {sum(sizes):,} images in {len(sizes):,} sets of identical images, "
        f"{leak_count:,} of which span splits"
    )


def _format_skipped(skipped: Sequence[SkippedFile], abbreviate: bool) -> str:
    paths_by_reason = defaultdict(list)
    for path, reason in skipped:
        paths_by_reason[reason].append(path)
    lines = [f"Skipped files: {len(skipped):,}"]
    for reason, paths in paths_by_reason.items():
        shown = paths[:MAX_SKIPPED_PER_REASON] if abbreviate else paths
        lines += [f"  {reason} ({len(paths):,}):", *(f"    {path}" for path in shown)]
        if len(shown) < len(paths):
            lines.append("    ... (`keras-fanl inspect` lists all)")
    return "\n".join(lines)


def _describe_pairs(table: SampleTable, pairs: list[tuple[int, int]]) -> str:
    first, second = map(table.get_sample_name, pairs[0])
    return f"Identical images ({len(pairs):,} sets of duplicates, such as {first} and {second})"
