"""The result of a hyperparameter search, and its significance test."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats
from tabulate import tabulate

BASELINE = "paper"  # The candidate with the paper's hyperparameters
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class SearchResult:
    """The result of `tune`. Every score is a validation accuracy.

    Attributes:
        leaderboard: The best trials, each a dict with its `trial` ID, `score` and hyperparameter
            `values`.
        repeats: The scores after retraining with new seeds, by trial ID and for `"paper"`.
    """

    leaderboard: list[dict[str, Any]]
    repeats: dict[str, list[float]]

    @property
    def winner(self) -> str:
        """The candidate with the highest mean in `repeats`. A tie goes to `"paper"`.

        The scores in `leaderboard` are not used, because selection biases them upwards.
        """
        return max(self.repeats, key=lambda name: (np.mean(self.repeats[name]), name == BASELINE))

    @property
    def p_value(self) -> float:
        """Welch's one-sided test of `winner` against `"paper"`, with a Bonferroni correction."""
        samples = self.repeats[self.winner], self.repeats[BASELINE]
        with warnings.catch_warnings(action="ignore"):  # Equal scores have zero variance.
            p_value = stats.ttest_ind(*samples, equal_var=False, alternative="greater").pvalue
        comparison_count = len(self.repeats) - 1
        return float(min(np.nan_to_num(p_value, nan=1) * comparison_count, 1))

    def format_summary(self) -> str:
        """Return the leaderboard, the retrained scores and the test's conclusion as text."""
        headers = "Trial", "Accuracy", "K", "Ratios", "Spatial gate", "Guidance", "Learning rate"
        trial_rows = [_format_trial(trial) for trial in self.leaderboard]
        repeat_rows = [
            (name, f"{np.mean(scores):.2%} ± {np.std(scores, ddof=1):.2%}")
            for name, scores in self.repeats.items()
        ]
        return "\n".join(
            [
                tabulate(trial_rows, headers, "plain", disable_numparse=True),
                f"\nRetrained with {len(self.repeats[BASELINE])} new seeds:",
                tabulate(repeat_rows, tablefmt="plain", disable_numparse=True),
                self._format_conclusion(),
            ]
        )

    def _format_conclusion(self) -> str:
        if self.winner == BASELINE:
            return "No trial outperforms the paper's hyperparameters."
        significance = "significant" if self.p_value < SIGNIFICANCE_LEVEL else "not significant"
        return (
            f"Trial {self.winner} outperforms the paper's hyperparameters. "
            f"The difference is {significance} (p = {self.p_value:.2g})."
        )


def _format_trial(trial: dict[str, Any]) -> list[str]:
    values = trial["values"]
    return [
        trial["trial"],
        f"{trial['score']:.2%}",
        str(values["num_clusters"]),
        " ".join(str(values[name] or "auto") for name in sorted(values) if "ratio" in name),
        "yes" if values["spatial_gate"] else "no",
        "yes" if values["guidance"] else "no",
        f"{values['learning_rate']:.2g}",
    ]
