"""Refit a run's thresholds, for a new target or a new site."""

import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_fanl.datasets.sources import Data
from keras_fanl.graph.runner import run_model
from keras_fanl.runs.holdout import HeldOutSet, load_held_out_set
from keras_fanl.runs.run import Run, RunLike, load
from keras_fanl.runs.sample_index import HashedSamples
from keras_fanl_runtime.calibration import Calibration
from keras_fanl_runtime.errors import InputError, check_integer
from keras_fanl_runtime.filesystem import lock_directory, write_atomically
from keras_fanl_runtime.flips import run_with_flips
from keras_fanl_runtime.outputs import check_replaceable
from keras_fanl_runtime.run_layout import CALIBRATION_FILE, RECORD_FILE, RUN_FILES, SAMPLES_FILE
from keras_fanl_runtime.thresholds import Target


def calibrate(
    run: RunLike,
    data: Data | None = None,
    *,
    target: Target | None = None,
    coverage: float = 0.95,
    split: str | None = None,
    images: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    **reading_settings: Any,
) -> Run:
    """Add a calibration to a run. Earlier calibrations stay in `calibration.json`.

    Args:
        run: A run or its directory.
        data: A labelled calibration set from the new site. `evaluate` then excludes its samples
            and their patients. Defaults to the run's own validation split.
        target: What the referral threshold must achieve. Defaults to referring 10%.
        coverage: The fraction of prediction sets that must contain the true class.
        split: The split of `data`. Defaults to `val`, or else to the split that it has.
        images: The size of a random subset to calibrate on. If patients are known, the subset
            fills patient by patient, so that the others remain for `evaluate`.
        seed: The seed of that subset.
        out: A directory for a calibrated copy. By default the run itself is updated.
        **reading_settings: Fields of `datasets.Reading`, such as `label_column`.

    Returns:
        The calibrated run.

    Raises:
        InputError: If the run has no uncertainty head, if the calibration set cannot support
            `target`, or if `out` contains a file that the copy would replace.

    Example:
        ```python
        target = keras_fanl.Target("sensitivity", 0.95, "malignant")
        run = keras_fanl.calibrate("runs/scans", "new-site", target=target)
        ```
    """
    run = load(run)
    if not run.calibrations:
        raise InputError(
            f"`run` must have an uncertainty head. Received: {run.path}, a multi-label run of an "
            "earlier version. `create_run(run.network, data, out)` adds one."
        )
    directory = run.resolve_output_directory(out)
    is_copy = directory.resolve() != run.path.resolve()
    if is_copy:
        _check_copy_directory(directory)
    held_out, _, index = load_held_out_set(run, data, split, reading_settings, for_calibration=True)
    if held_out.is_own and held_out.split == "test" and (split is None or images is None):
        raise InputError(
            "Calibrating on the whole test split leaves none to score. Set split='test' and "
            f"`images`. Received: split={split!r}, images={images}"
        )
    if images is not None:
        held_out = _sample_subset(held_out, images, seed)

    is_new_site = not (held_out.is_own and held_out.split == "val")
    first = run.calibrations[0]
    calibration = Calibration.fit(
        run_with_flips(partial(run_model, run.model), held_out.images, first.flips),
        held_out.labels,
        run.class_names,
        target or Target(),
        coverage,
        refit_temperature=is_new_site,
        source=f"{held_out.name} {held_out.split}",
        groups=held_out.group_ids if held_out.unit == "patient" else None,
        max_hesitation=first.max_hesitation,
        flips=first.flips,
    )
    if is_new_site:
        index.other_usages.append(("calibration", HashedSamples.from_metadata(held_out.metadata)))
    calibrated = replace(run, path=directory, calibrations=[*run.calibrations, calibration])
    with lock_directory(directory):
        if is_copy:
            _check_copy_directory(directory)
        index.save(directory)  # First: after an interruption, too many samples are excluded.
        calibrated.save_calibrations(directory)
        for name in RUN_FILES if is_copy else ():
            if name not in (SAMPLES_FILE, CALIBRATION_FILE) and (run.path / name).exists():
                with write_atomically(directory / name) as temporary:
                    shutil.copyfile(run.path / name, temporary)
    return calibrated


def _check_copy_directory(directory: Path) -> None:
    if (directory / RECORD_FILE).exists():
        raise InputError(
            f"{directory / RECORD_FILE} exists. Calibrate that run itself, or set another `out`."
        )
    check_replaceable(*(directory / name for name in RUN_FILES))


def _sample_subset(held_out: HeldOutSet, count: int, seed: int) -> HeldOutSet:
    check_integer("images", count)
    if count > len(held_out.labels):
        raise InputError(
            f"`images` must be at most {len(held_out.labels)}, the unused samples of "
            f"{held_out.name}. Received: images={count}"
        )
    rng = np.random.default_rng(seed)
    if held_out.unit == "image":
        return held_out.take(rng.choice(len(held_out.labels), count, replace=False))
    order = rng.permutation(len(held_out.labels))
    patient_rank = rng.permutation(held_out.group_ids.max() + 1)[held_out.group_ids[order]]
    return held_out.take(order[np.argsort(patient_rank, kind="stable")][:count])
