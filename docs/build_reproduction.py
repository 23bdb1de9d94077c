"""Update the tables in docs/reproduction.md from the runs in docs/results/."""

import csv
import re
from collections import defaultdict

import numpy as np
from build_results import DOCS_DIRECTORY, STUDIES, read_summary
from tabulate import tabulate

from keras_fanl.benchmarking.significance import ScoresBySeed, compute_paired_difference
from keras_fanl.benchmarking.summary import format_difference
from keras_fanl.benchmarking.variants import SEEDS

PAGE = DOCS_DIRECTORY / "reproduction.md"
NORMALIZED = "fanl-normalized"
# The paper's test accuracies, in percent
PUBLISHED_ACCURACIES = {
    "pathmnist_30k": {
        "fanl": 84.41,
        "cnn": 82.72,
        "se": 82.63,
        "cbam": 82.89,
        "eca": 81.86,
        "ca": 82.43,
        "matched": 84.27,
        "no-spatial": 83.47,
        "no-guidance": 83.51,
        "only-mu": 83.26,
        "k2": 83.60,
        "k5": 83.42,
    },
    "pathmnist_30k_paper": {"fanl": 84.41, "cnn": 82.72},
    "pathmnist": {
        "fanl": 89.08,
        "cnn": 87.28,
        "se": 87.16,
        "cbam": 87.64,
        "eca": 87.14,
        "ca": 87.42,
    },
}


def format_scores(scores: ScoresBySeed) -> str:
    """Format scores as their mean ± standard deviation over seeds."""
    values = list(scores.values())
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}"


def format_paired_gain(scores: dict[str, ScoresBySeed], variant: str) -> list[str]:
    """Return the normalised FANL's gain over `variant`, and its p-value, as two cells."""
    if variant == NORMALIZED:
        return ["", ""]
    mean, low, high, p = compute_paired_difference(scores[NORMALIZED], scores[variant])
    return [format_difference(mean, low, high), "< 0.001" if p < 0.001 else f"{p:.3f}"]


def build_from_scratch_table() -> list[list[str]]:
    """Return the accuracies on the 30k subset, and the normalised FANL's paired gains."""
    summary = read_summary("pathmnist_30k_normalized")
    val_accuracies: dict[str, ScoresBySeed] = {
        variant: {row["seed"]: 100 * row["val_accuracy"] for row in rows}
        for variant, rows in summary.runs.items()
    }
    table = [["From scratch", "Test accuracy, %", "Gain on test", "p", "Gain on validation", "p"]]
    for variant in NORMALIZED, "fanl", "no-fuzzy", "cbam":
        table.append(
            [
                f"`{variant}`",
                format_scores(summary.accuracies[variant]),
                *format_paired_gain(summary.accuracies, variant),
                *format_paired_gain(val_accuracies, variant),
            ]
        )
    return table


def build_frozen_backbone_table() -> list[list[str]]:
    """Return the balanced accuracies on a frozen backbone, and the normalised FANL's gains."""
    scores: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    with (DOCS_DIRECTORY / "results/frozen_backbone.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            accuracy = 100 * float(row["balanced_accuracy"])
            scores[row["variant"]][row["dataset"]][int(row["seed"])] = accuracy
    means: dict[str, ScoresBySeed] = {
        variant: {seed: np.mean([by_seed[seed] for by_seed in datasets.values()]) for seed in SEEDS}
        for variant, datasets in scores.items()
    }
    table = [["Frozen backbone", *scores[NORMALIZED], "Mean", "Gain", "p"]]
    for variant, datasets in scores.items():
        cells = map(format_scores, [*datasets.values(), means[variant]])
        table.append([f"`{variant}`", *cells, *format_paired_gain(means, variant)])
    return table


def build_published_comparison_table() -> list[list[str]]:
    """Return FANL's published and measured accuracy gain over each variant."""
    table = [["Study", "Baseline", "Published", "Measured", "p", "p, paired", "Outcome"]]
    for name, published in PUBLISHED_ACCURACIES.items():
        title, _ = STUDIES[name]
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for index, variant in enumerate(key for key in published if key != "fanl"):
            difference = read_summary(name).differences[variant]
            is_reproduced = difference.mean < 0 and difference.paper_p < 0.05
            table.append(
                [
                    "" if index else f"[{title}](results.md#{anchor})",
                    f"`{variant}`",
                    f"{published['fanl'] - published[variant]:+.2f}",
                    format_difference(-difference.mean, -difference.high, -difference.low),
                    f"{difference.paper_p:.3f}",
                    f"{difference.paired_p:.3f}",
                    "Reproduced" if is_reproduced else "Not reproduced",
                ]
            )
    return table


def compute_means(name: str, column: str) -> dict[str, float]:
    """Return each variant's mean of `column` in the study `name`."""
    columns = read_summary(name).get_column(column)
    return {variant: values.mean() for variant, values in columns.items()}


def format_claim_measurements() -> dict[str, str]:
    """Return the "Measured" cell of each claim that the runs measure."""

    def compute_cost_ratio(column: str) -> float:
        costs = compute_means("pathmnist_30k", column)
        return costs["fanl"] / costs["cnn"]

    accuracy, ece, hesitation_auroc, softmax_auroc = (
        compute_means("pathmnist_30k_paper", column)
        for column in ("accuracy", "ece", "hesitation_auroc", "error_auroc")
    )
    tissues = "cancer-associated stroma", "background", "smooth muscle"
    f1_scores = (compute_means("pathmnist_30k", f"f1: {tissue}") for tissue in tissues)
    f1_gains = (100 * (scores["fanl"] - scores["cnn"]) for scores in f1_scores)
    return {
        "FANL's accuracy on the 30k subset": (
            "{fanl:.2%}; the plain CNN has {cnn:.2%}".format(**accuracy)
        ),
        "FANL is well calibrated": f"{ece['fanl']:.3f}",
        "Hesitation detects errors": (
            f"{hesitation_auroc['fanl']:.2f}; max-softmax has {softmax_auroc['fanl']:.2f}"
        ),
        "FANL adds few parameters": f"{compute_cost_ratio('parameters') - 1:.2%}",
        "FANL adds few multiply-adds": (
            f"{compute_cost_ratio('multiply_adds') - 1:.1%}, "
            f"but {compute_cost_ratio('latency_ms'):.1f} times the latency for one image"
        ),
        "FANL gains on stroma, background and muscle": (
            "{:.1f}, {:.1f} and {:.1f} points of F1".format(*f1_gains)
        ),
    }


def replace_once(pattern: str, replacement: str, text: str) -> str:
    """Apply `re.sub` in multiline mode, and raise `ValueError` unless there is one match."""
    text, match_count = re.subn(pattern, replacement, text, flags=re.MULTILINE)
    if match_count != 1:
        raise ValueError(f"{PAGE} must match {pattern!r} once. Received: {match_count} matches")
    return text


def build_page() -> str:
    """Return the text of reproduction.md with current tables, each found by its first header."""
    text = PAGE.read_text(encoding="utf-8")
    tables = (
        build_from_scratch_table(),
        build_frozen_backbone_table(),
        build_published_comparison_table(),
    )
    for header, *rows in tables:
        table = tabulate(rows, header, "github", disable_numparse=True)
        text = replace_once(rf"^\| {header[0]} +\|.*\n(\|.*\n)*", f"{table}\n", text)
    for claim, measurement in format_claim_measurements().items():
        text = replace_once(rf"^(\| {claim} \|[^|]*\|)[^|]*", rf"\1 {measurement} ", text)
    return text


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
