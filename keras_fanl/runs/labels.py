"""Convert a dataset's labels to the class order of a run."""

import numpy as np

from keras_fanl.datasets import Dataset
from keras_fanl.datasets.samples import normalize_name
from keras_fanl.runs.run import Run
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.tasks import MISSING_LABEL


def match_labels(run: Run, dataset: Dataset, labels: np.ndarray) -> np.ndarray:
    """Return `labels` of `dataset` as labels of `run`.

    Classes are matched by name. Classes that have only numbers are matched by index, unless the
    numbers are also the model's class names.

    Raises:
        InputError: If the tasks differ, if a class is unknown to the model, or if numbers match
            differently as names and as indices.
    """
    if run.task.is_multi_label:
        return _match_findings(run, dataset, labels)
    if dataset.task.is_multi_label:
        raise InputError(f"Expected {run.task} labels. Received: {dataset.name} is multi-label")
    present = np.unique(labels)
    by_name = _match_names(run, dataset)
    by_index = np.arange(len(dataset.class_names))
    by_index[len(run.class_names) :] = -1
    if not dataset.has_class_names:
        # Labels of the other splits are evidence too: all of them must be names, or all indices.
        used = np.unique(np.concatenate([split.labels for split in dataset.splits.values()]))
        are_names, are_indices = by_name[used].min() >= 0, by_index[used].min() >= 0
        if are_names and are_indices and (by_name[used] != used).any():
            raise InputError(
                f"The labels {used.tolist()} of {dataset.name} are ambiguous: they can be indices "
                f"or names of the model's classes {run.class_names}. Add `class_names` to the "
                "data, with one name for each label from 0."
            )
        mapping = by_name if are_names else by_index
    else:
        mapping = by_index if _is_numbered(dataset) and by_name.max() < 0 else by_name
    _check_known(run, dataset, present[mapping[present] < 0])
    return mapping[labels]


def _match_findings(run: Run, dataset: Dataset, labels: np.ndarray) -> np.ndarray:
    class_count = len(dataset.class_names)
    mapping = _match_names(run, dataset)
    if class_count == len(run.class_names) and _is_numbered(dataset) and mapping.min() < 0:
        mapping = np.arange(class_count)
    _check_known(run, dataset, np.flatnonzero(mapping < 0))
    # A table that lists findings by name denies those that it never mentions.
    lists_findings = dataset.provenance is not None and dataset.provenance.lists_findings
    matched = np.full((len(labels), len(run.class_names)), 0 if lists_findings else MISSING_LABEL)
    matched[:, mapping] = labels
    return matched


def _match_names(run: Run, dataset: Dataset) -> np.ndarray:
    """Return the run's index of each class of `dataset`, or −1."""
    indices = {normalize_name(name): index for index, name in enumerate(run.class_names)}
    indices |= {name: index for index, name in enumerate(run.class_names)}
    names = dataset.class_names
    return np.array([indices.get(name, indices.get(normalize_name(name), -1)) for name in names])


def _is_numbered(dataset: Dataset) -> bool:
    return list(dataset.class_names) == list(map(str, range(len(dataset.class_names))))


def _check_known(run: Run, dataset: Dataset, unknown_labels: np.ndarray) -> None:
    if len(unknown_labels):
        unknown = [dataset.class_names[label] for label in unknown_labels]
        raise InputError(
            f"The classes of {dataset.name} do not match the model's. "
            f"Expected: {', '.join(run.class_names)}. Received: {', '.join(unknown)}"
        )
