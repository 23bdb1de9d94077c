"""Write docs/results.md and docs/differences.png from the runs in docs/results/."""

from functools import cache
from pathlib import Path

from keras_fanl.benchmarking import summarize
from keras_fanl.benchmarking.summary import SCORE_TITLES, Summary, format_markdown

DOCS_DIRECTORY = Path(__file__).parent
# For each results file: its title, and the arguments of `keras-fanl benchmark` for all its runs.
STUDIES = {
    "pathmnist_30k": ("PathMNIST, 30k subset", "pathmnist_30k --epochs 10"),
    "pathmnist_30k_normalized": ("PathMNIST, 30k subset, normalised", "pathmnist_30k --epochs 10"),
    "pathmnist_30k_paper": (
        "PathMNIST, 30k subset, the paper's recipe",
        "pathmnist_30k --recipe paper --batch-size 32 --backend jax",
    ),
    "pathmnist": ("PathMNIST", "pathmnist --epochs 10"),
    "pneumoniamnist": ("PneumoniaMNIST", "pneumoniamnist --epochs 10"),
    "pneumoniamnist_normalized": ("PneumoniaMNIST, normalised", "pneumoniamnist"),
}
# Runs with the same arguments that a study shares with another results file
SHARED_RUNS = {"pathmnist_30k_normalized": ("pathmnist_30k", ("fanl", "no-fuzzy", "cbam"))}
LEARNING_RATE_FILES = {
    "0.006": "rate_0.006",
    "0.012 (default)": "pathmnist_30k",
    "0.024": "rate_0.024",
}
INTRODUCTION = """# Results

`python docs/build_results.py` builds this page from the runs in [`results/`](results).
[Reproduction](reproduction.md) interprets the results, and [Benchmarking](benchmarking.md) defines
the columns. Each run used one CPU core, and TensorFlow unless its command names another backend.
The two studies of `fanl-normalized` specified their paired tests in advance, and the first reuses
three variants' runs from the study before it. In all other studies, the paired test was chosen
after the results were seen. Latency was measured separately, on TensorFlow in one process, and not
for the runs of those two studies.
"""


@cache
def read_summary(name: str) -> Summary:
    """Return the runs in `results/{name}.csv` whose seed all variants have."""
    runs = summarize(DOCS_DIRECTORY / f"results/{name}.csv").runs
    if name in SHARED_RUNS:
        source, variants = SHARED_RUNS[name]
        runs = {variant: read_summary(source).runs[variant] for variant in variants} | runs
    seeds = set.intersection(*({row["seed"] for row in rows} for rows in runs.values()))
    return Summary(
        {variant: [row for row in rows if row["seed"] in seeds] for variant, rows in runs.items()}
    )


def build_study_section(name: str, title: str, arguments: str) -> list[str]:
    """Return the paragraphs with one study's command and tables."""
    summary = read_summary(name)
    seeds = ",".join(map(str, summary.accuracies[summary.reference]))
    command = f"{arguments} --variants {','.join(summary.runs)} --seeds {seeds} --out DIR"
    paragraphs = [f"## {title}\n", f"`keras-fanl benchmark {command}`\n"]
    for table_title, table in summary.tables().items():
        # reproduction.md reports the AUROC of π.
        columns = (c for c in zip(*table, strict=True) if c[0] != SCORE_TITLES["hesitation_auroc"])
        rows = [list(row) for row in zip(*columns, strict=True)]
        paragraphs.append(f"### {table_title}\n\n{format_markdown(rows)}\n")
    return paragraphs


def build_learning_rate_section() -> list[str]:
    """Return the paragraphs with the validation accuracy at each learning rate."""
    variants = "fanl", "cnn", "cbam"
    table = [["Learning rate", *variants]]
    for learning_rate, name in LEARNING_RATE_FILES.items():
        runs = read_summary(name).runs
        rows = (row for variant in variants for row in runs[variant] if row["seed"] == 1001)
        table.append([learning_rate, *(f"{100 * row['val_accuracy']:.2f}" for row in rows)])
    return [
        "## Learning rate\n",
        "Validation accuracy, %, of `keras-fanl benchmark pathmnist_30k --epochs 10 --split val "
        "--variants fanl,cnn,cbam --seeds 1001 --learning-rate RATE --out DIR`.\n",
        f"{format_markdown(table)}\n",
    ]


def build_page() -> str:
    """Return the text of results.md."""
    paragraphs = [INTRODUCTION]
    for name, (title, arguments) in STUDIES.items():
        paragraphs += build_study_section(name, title, arguments)
    return "\n".join(paragraphs + build_learning_rate_section())


if __name__ == "__main__":
    (DOCS_DIRECTORY / "results.md").write_text(build_page(), encoding="utf-8")
    read_summary("pathmnist_30k").plot().savefig(DOCS_DIRECTORY / "differences.png", dpi=130)
