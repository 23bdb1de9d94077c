"""Select and caption the images that the report shows."""

import base64
import io
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_fanl.datasets.samples import format_groups
from keras_fanl.report.image_plots import compute_heatmaps, select_explained_classes
from keras_fanl.report.pixels import overlay_heatmap, render_image, select_slice
from keras_fanl.report.spreadsheets import format_labels
from keras_fanl.runs.audit import SplitAudit
from keras_fanl.runs.holdout import HeldOutSet
from keras_fanl.runs.run import Run
from keras_fanl_runtime.calibration import Outputs
from keras_fanl_runtime.input_format import standardize_images
from keras_fanl_runtime.tasks import find_errors

EXAMPLE_COUNT, SUSPECT_COUNT = 6, 12
THUMBNAIL_SIZE = 224


class Card(NamedTuple):
    """A captioned image.

    Attributes:
        name: The sample's file, or its position in an array.
        urls: The data URL of the image, and that of its heatmap if it has one.
        details: The lines of the caption, as values by title.
    """

    name: str
    urls: list[str]
    details: dict[str, str]


def select_examples(outputs: Outputs, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Return the indices of the `correct` examples and of the most confident `errors`.

    The correct examples are random, and are taken from each predicted label in turn.
    """
    is_error = find_errors(outputs, labels)
    by_confidence = np.argsort(outputs.get("uncertainty", -outputs["probability"]), kind="stable")
    correct = np.random.default_rng(0).permutation(np.flatnonzero(~is_error))
    turns = np.zeros(len(correct), int)
    for label in set(predicted := outputs["label"][correct]):
        turns[predicted == label] = np.arange(np.sum(predicted == label))
    return {
        "correct": correct[np.argsort(turns, kind="stable")][:EXAMPLE_COUNT],
        "errors": by_confidence[is_error[by_confidence]][:EXAMPLE_COUNT],
    }


class CardFactory:
    """Creates the cards of one evaluation.

    Args:
        run: The evaluated run.
        splits: The samples that can be shown. Their common directory is omitted from the names.
    """

    def __init__(self, run: Run, splits: Sequence[HeldOutSet]) -> None:
        self.run = run
        names = [name for split in splits for name in split.names]
        prefix = os.path.commonprefix(names)  # noqa: RUF071 (`commonpath` rejects two drives)
        self.directory = prefix[: prefix.rfind(os.sep) + 1]

    def shorten_name(self, name: str) -> str:
        """Return a sample's `name` without the common directory, as valid Unicode."""
        return name.removeprefix(self.directory).encode(errors="backslashreplace").decode()

    def make_prediction_cards(
        self, samples: HeldOutSet, outputs: Outputs, indices: np.ndarray
    ) -> list[Card]:
        """Return the samples at `indices` with their predictions and heatmaps."""
        classes = select_explained_classes(outputs)[indices]
        heatmaps = compute_heatmaps(self.run, samples.images[indices], classes)
        cards = []
        for position, index in enumerate(indices):
            predicted = outputs["label"][index] or "no finding"
            details = {"Predicted": f"{predicted} ({outputs['probability'][index]:.0%})"}
            if "refer" in outputs:
                decision = "referred" if outputs["refer"][index] else "accepted"
                details["Uncertainty"] = f"{outputs['uncertainty'][index]:.3f}, {decision}"
            heatmap = None if heatmaps is None else heatmaps[position]
            if heatmap is not None and self.run.task.is_multi_label:
                details["Heatmap"] = self.run.class_names[classes[position]]
            cards.append(self._make_card(samples, index, details, heatmap))
        return cards

    def make_label_error_cards(self, audit: SplitAudit) -> list[Card]:
        """Return the likely label errors of one split, with the least probable label first."""
        order = np.argsort(audit.label_probabilities, kind="stable")
        return [
            self._make_card(
                audit.samples,
                index,
                {
                    "Suggested": self._format_label(audit.suggested_labels, index),
                    "Label probability": f"{audit.label_probabilities[index]:.1%}",
                },
            )
            for index in order[audit.is_label_error[order]][:SUSPECT_COUNT]
        ]

    def make_outlier_cards(self, audit: SplitAudit) -> list[Card]:
        """Return the outliers of one split, with the highest score first."""
        scores = audit.outlier_scores
        order = np.argsort(-scores, kind="stable")
        return [
            self._make_card(audit.samples, index, {"Outlier score": f"{scores[index]:.1f}"})
            for index in order[audit.is_outlier[order]][:SUSPECT_COUNT]
        ]

    def _make_card(
        self,
        samples: HeldOutSet,
        index: int,
        details: dict[str, str],
        heatmap: np.ndarray | None = None,
    ) -> Card:
        (image,) = batch = samples.images[[index]]
        if self.run.format.units == "z-score":  # Lazily read images are not standardized yet.
            (image,) = standardize_images(batch)
        (group,) = format_groups(samples.metadata.patients[[index]], samples.provenance)
        details = {"Patient": group, "Label": self._format_label(samples.labels, index), **details}
        if (slice_index := select_slice(image, heatmap)) is not None:
            details["Slice"] = f"{slice_index + 1} of {len(image)}"
        rgb = render_image(image, self.run.pixel_range, slice_index)
        panels = [rgb] if heatmap is None else [rgb, overlay_heatmap(rgb, heatmap, slice_index)]
        return Card(
            self.shorten_name(samples.names[index]),
            list(map(_encode_thumbnail, panels)),
            {title: value for title, value in details.items() if value},
        )

    def _format_label(self, labels: np.ndarray, index: int) -> str:
        return format_labels(labels[[index]], self.run.class_names)[0] or "no finding"


def _encode_thumbnail(rgb: np.ndarray) -> str:
    """Return a JPEG data URL. Extreme aspect ratios, such as a sequence's, are stretched."""
    image = Image.fromarray(np.round(255 * rgb).astype(np.uint8))
    size = np.maximum(THUMBNAIL_SIZE * np.array(image.size) // max(image.size), THUMBNAIL_SIZE // 3)
    is_enlarged = max(image.size) < THUMBNAIL_SIZE // 2
    resampling = Image.Resampling.NEAREST if is_enlarged else Image.Resampling.BICUBIC
    buffer = io.BytesIO()
    image.resize(tuple(size), resampling).save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
