"""Train a classifier and save it in a run directory."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from keras_fanl_cli.arguments import (
    add_backbone_options,
    add_setting,
    add_training_arguments,
    get_settings,
)
from keras_fanl_runtime.run_layout import METRICS_FILE


def add_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("--out", metavar="RUN", type=Path, help="the run directory (default: runs/DATA)")
    add_option("--resume", action="store_true", help="continue from the last checkpoint in RUN")
    add_option("--overwrite", action="store_true", help="replace the run in RUN after training")
    add_option("--folds", metavar="N", type=int, help="cross-validate, in RUN/fold1 to RUN/foldN")
    add_setting(parser, "--epochs", metavar="N", type=int, help="default: from the dataset size")
    add_setting(parser, "--seed", metavar="N", type=int, help="the training seed (default: 0)")
    add_training_arguments(parser)
    model_group = parser.add_argument_group("model")
    add_backbone_options(model_group)
    add_model_setting = partial(add_setting, model_group)
    add_model_setting(
        "--attention",
        choices=("fanl", "se", "cbam", "eca", "ca", "plain", "none", "matched"),
        type=str.lower,
        help="matched is a plain CNN with FANL-CNN's parameter count (default: fanl)",
    )
    add_model_setting(
        "--from", "from_run", metavar="RUN", help="fine-tune a run or a pretrained model"
    )


def main(arguments: Namespace) -> None:
    import keras_fanl
    from keras_fanl.report.tables import OVERALL, format_number
    from keras_fanl_runtime.filesystem import read_json

    data_name = arguments.data or keras_fanl.training.Config.resolve(arguments.config).data or "run"
    out = arguments.out or Path("runs", Path(data_name).resolve().stem)
    options = {key: vars(arguments)[key] for key in ("config", "devices", "resume", "overwrite")}
    options |= get_settings(arguments)
    if arguments.folds is not None:
        summary = keras_fanl.cross_validate(arguments.data, out, arguments.folds, **options)
        for name, metric in summary.items():
            title, spec = OVERALL[name]
            mean, std = (format_number(metric[key], spec) for key in ("mean", "std"))
            print(f"{title}: {mean} ± {std}")
        return
    run = keras_fanl.train(arguments.data, out, **options)
    if arguments.devices.worker_index:
        return
    for split, metrics in read_json(run.path / METRICS_FILE).items():
        print(
            f"{split}: accuracy {metrics['accuracy']:.2%}, "
            f"balanced {format_number(metrics['balanced_accuracy'], '.2%')}, "
            f"AUC {format_number(metrics['auc'], '.4f')}, ECE {metrics['ece']:.4f}"
        )
    if run.calibration:
        print(run.calibration.format_summary())
    print(f"Saved in {run.path} after {run.record['seconds']:.0f} s.")
