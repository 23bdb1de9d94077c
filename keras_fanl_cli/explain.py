"""Plot the heatmap of the predicted class and each FANL layer's attention map for some images."""

import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path

from keras_fanl_cli.arguments import add_run_argument
from keras_fanl_runtime.errors import InputError
from keras_fanl_runtime.run_layout import EXPLANATION_FILE

MAX_IMAGES = 32


def add_arguments(parser: ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument(
        "inputs",
        metavar="IMAGE",
        nargs="+",
        help=f"image files or directories, {MAX_IMAGES} images at most",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        help=f"a .png, .pdf or .svg file (default: RUN/{EXPLANATION_FILE})",
    )


def main(arguments: Namespace) -> None:
    import numpy as np

    import keras_fanl
    from keras_fanl_runtime.discovery import find_image_files
    from keras_fanl_runtime.filesystem import check_suffix
    from keras_fanl_runtime.loading import load_image
    from keras_fanl_runtime.outputs import write_output

    run = keras_fanl.load(arguments.run)
    paths = find_image_files(arguments.inputs, volumes=len(run.input_shape) == 4)
    files = list(itertools.islice(paths, MAX_IMAGES + 1))
    if len(files) > MAX_IMAGES:
        raise InputError(f"IMAGE must name at most {MAX_IMAGES} images. Received: more than that")
    out = arguments.out or run.resolve_output_directory(None) / EXPLANATION_FILE
    check_suffix(out, ".png", ".pdf", ".svg")
    images = np.stack([load_image(file, run.format) for file in files])
    if out.exists() and any(map(out.samefile, files)):
        raise InputError(f"--out must not be one of the inputs. Received: {out}")
    with write_output(out) as temporary:
        figure = keras_fanl.report.heatmaps(run, images, [Path(file).name for file in files])
        figure.savefig(temporary, dpi=150)
    print(f"Wrote {out}")
