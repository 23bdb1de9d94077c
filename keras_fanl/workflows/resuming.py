"""Verify that a resumed run has the settings and the data that it started with."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from keras_fanl.datasets import Dataset
from keras_fanl.training.config import Config, ConfigSource
from keras_fanl.training.selection import resolve_sources
from keras_fanl_runtime.errors import InputError


def resolve_resumed_config(
    saved_path: Path, source: ConfigSource, settings: dict[str, Any], out: Path
) -> Config:
    """Return the configuration of the run in `out`, which the requested one must equal."""
    saved = resolve_sources(Config.resolve(saved_path))
    requested = Config.resolve(source or saved, **settings)
    if requested.backbone == "auto":
        requested = Config.resolve(source or saved, **settings | {"backbone": saved.backbone})
    requested = resolve_sources(replace(requested, data=saved.data))
    for name in (field.name for field in fields(Config) if field.compare):
        if getattr(saved, name) != getattr(requested, name):
            raise InputError(
                f"Cannot resume {out} with another {name}. Expected {getattr(saved, name)!r}. "
                f"Received: {name}={getattr(requested, name)!r}"
            )
    return requested


def check_resume_data(expected_hash: str, dataset: Dataset, out: Path) -> None:
    """Raise `InputError` unless `dataset` has the hash of the data of the run in `out`."""
    if dataset.sha256 != expected_hash:
        raise InputError(
            f"Cannot resume {out} with other data. Expected SHA-256 {expected_hash[:12]}. "
            f"Received: {dataset.name} with {dataset.sha256[:12]}"
        )
