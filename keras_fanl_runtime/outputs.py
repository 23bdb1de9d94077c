"""The overwrite rule of every command: replace only this library's own unmodified output.

Each output has a receipt, a file of the same name in the hidden directory `.keras-fanl` beside it,
which holds the SHA-256 of its content. Neither a name nor a header could tell a manifest from an
earlier CSV output, or tell that a user has edited one.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keras_fanl_runtime import run_layout
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.filesystem import write_text

RECEIPTS_DIRECTORY = ".keras-fanl"
# Runs of format version 1 have no receipts, so their outputs are identified by these bytes.
FORMAT_1_SIGNATURES = {
    run_layout.EVALUATION_FILE: ("", b'"left_out"'),
    run_layout.REPORT_FILE: ("", b"by keras-fanl"),
    run_layout.EXPLANATION_FILE: ("", b"Software\0Matplotlib"),
    run_layout.EXPORT_FILES["onnx"]: ("", b"pixel_range"),
    run_layout.EXPORT_FILES["savedmodel"]: ("assets.extra/metadata.json", b"pixel_range"),
}


def is_own_output(path: Path) -> bool:
    """Return whether this library wrote the file or directory `path`, and it is unmodified."""
    if path.is_symlink() or not path.exists():
        return False
    receipt = _get_receipt_path(path)
    if receipt.is_file():
        return _compute_digest(path) in receipt.read_text().split()
    if path.name in FORMAT_1_SIGNATURES and path.with_name(run_layout.RECORD_FILE).is_file():
        member, signature = FORMAT_1_SIGNATURES[path.name]
        return (path / member).is_file() and signature in (path / member).read_bytes()
    return False


def check_replaceable(*paths: Path) -> None:
    """Verify that each path is absent, empty, or an unmodified earlier output.

    Raises:
        InputError: Otherwise. The message names the path.
    """
    for path in paths:
        if os.path.lexists(path) and not (_is_empty(path) or is_own_output(path)):
            raise InputError(
                f"{path} exists and is not an unmodified output of keras-fanl, so it is not "
                "replaced. Choose another output path, or move it away."
            )


@contextmanager
def write_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, which replaces `path` on success.

    Raises:
        InputError: If `check_replaceable` rejects `path`.
    """
    check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as directory:
        temporary = Path(directory, path.name)
        yield temporary
        check_replaceable(path)
        if temporary.is_file():
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        # The receipt accepts both versions, so an interruption cannot orphan either.
        versions = [temporary, path] if path.exists() else [temporary]
        write_text(_get_receipt_path(path), "\n".join(map(_compute_digest, versions)))
        if temporary.is_dir() and path.exists():
            path.replace(Path(directory, f"{path.name}.previous"))
        temporary.replace(path)


def write_output_text(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, under the rule of `write_output`."""
    with write_output(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def remove_output(path: Path) -> None:
    """Delete `path` and its receipt if it is an unmodified earlier output. Keep anything else."""
    if is_own_output(path):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
        _get_receipt_path(path).unlink(missing_ok=True)


def _get_receipt_path(path: Path) -> Path:
    return path.parent / RECEIPTS_DIRECTORY / path.name


def _is_empty(path: Path) -> bool:
    if path.is_symlink():
        return False
    return not any(path.iterdir()) if path.is_dir() else path.is_file() and not path.stat().st_size


def _compute_digest(path: Path) -> str:
    if path.is_dir():
        members = [(member.name, _compute_digest(member)) for member in sorted(path.iterdir())]
        return hashlib.sha256(ascii(members).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
