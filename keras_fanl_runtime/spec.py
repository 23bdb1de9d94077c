"""Everything except the model that prediction needs, and its form as an export's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keras_fanl_runtime.calibration import Calibration
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.input_format import LUMA, InputFormat
from keras_fanl_runtime.run_files import FORMAT_VERSION, check_format_version
from keras_fanl_runtime.tasks import Task

GROUPING_FIELDS = ("group_by", "group_column", "layout")
# For programs that do not use `loading`, which implements it
PREPROCESSING = {
    "resize": "PIL.Image.resize with Resampling.BILINEAR, which antialiases",
    "keep_aspect_ratio": False,
    "round_8_bit_images": True,
    "color_order": "RGB",
    "rgb_to_grayscale": LUMA.tolist(),
    "apply_exif_orientation": True,
    "alpha_background": "white",
}


@dataclass(frozen=True)
class ClassifierSpec:
    """Describes how inputs reach a model, and how its outputs become decisions.

    Attributes:
        format: The shape, units and value range of the model's input.
        task: The type of classification problem.
        class_names: The class names, in the order of the logits.
        calibration: The calibration in use, or `None` if the model has no uncertainty head.
        grouping: Those of `GROUPING_FIELDS` that identified the patients in training.
    """

    format: InputFormat
    task: Task
    class_names: list[str]
    calibration: Calibration | None
    grouping: dict[str, str]

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], calibration: Calibration | None
    ) -> ClassifierSpec:
        """Create the spec of a run from the content of its `run.json`."""
        reading = record["data"].get("reading") or {}
        grouping = {
            name: reading[name]
            for name in GROUPING_FIELDS
            if reading.get(name) not in (None, "none")
        }
        input_format, task = InputFormat.from_record(record), Task(record["task"])
        return cls(input_format, task, record["class_names"], calibration, grouping)

    @classmethod
    def from_metadata(cls, metadata: Any, path: Path) -> ClassifierSpec:
        """Invert `to_metadata`.

        Raises:
            InputError: If `metadata` is incomplete or has a later version. It names `path`.
        """
        check_format_version(metadata, path, "class_names", "task", "calibration", "grouping")
        try:
            calibration = metadata["calibration"] and Calibration.from_dict(metadata["calibration"])
            record = {**metadata, "data": {"reading": metadata["grouping"]}}
            return cls.from_record(record, calibration)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The metadata of {path} is damaged: {error}") from error

    def to_metadata(self) -> dict[str, Any]:
        """Return the spec as JSON values, without anything that identifies a sample."""
        calibration = self.calibration and replace(self.calibration, fingerprints=[]).to_dict()
        return {
            "format_version": FORMAT_VERSION,
            "class_names": self.class_names,
            "task": str(self.task),
            **self.format.to_record(),
            "preprocessing": PREPROCESSING,
            "grouping": self.grouping,
            "calibration": calibration,
            **{
                name: calibration[name]
                for name in ("threshold", "max_hesitation", "set_floor")
                if calibration
            },
        }
