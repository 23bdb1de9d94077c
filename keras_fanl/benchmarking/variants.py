"""The networks that a benchmark can compare, and named sets of them."""

from typing import Any

from keras_fanl.training import Config

REFERENCE = "fanl"
SEEDS = (1001, 1002, 1003, 1004, 1005)  # The paper's seeds

# For each variant: `Config.attention`, and the arguments of its attention layers.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "fanl": ("fanl", {}),
    "fanl-normalized": ("fanl", {"normalize": True}),
    "cnn": ("none", {}),
    "se": ("se", {}),
    "cbam": ("cbam", {}),
    "eca": ("eca", {}),
    "ca": ("ca", {}),
    "matched": ("matched", {}),
    "no-spatial": ("fanl", {"spatial_gate": False}),
    "no-guidance": ("fanl", {"guidance": False}),
    "only-mu": ("fanl", {"membership_only": True}),
    "fixed-fusion": ("fanl", {"fusion_weights": [1 / 3] * 3}),
    "k2": ("fanl", {"num_clusters": 2}),
    "k5": ("fanl", {"num_clusters": 5}),
    "cbam-residual": ("cbam", {"residual": True}),
    "no-residual": ("fanl", {"residual": False}),
    "no-fuzzy": ("plain", {}),
}
STUDIES = {
    "comparison": ("fanl", "cnn", "se", "cbam", "eca", "ca", "matched"),
    "ablations": ("fanl", "no-spatial", "no-guidance", "only-mu", "fixed-fusion", "k2", "k5"),
    "controls": ("fanl", "cbam", "cbam-residual", "no-residual", "no-fuzzy"),
    "normalization": ("fanl", "fanl-normalized", "no-fuzzy", "cbam"),
    "all": tuple(VARIANTS),
}
TWO_TAILED = ("k2", "k5")  # The paper's other t-tests have the alternative "FANL is better".


def configure_variant(base: Config, variant: str, seed: int) -> Config:
    """Return the configuration of one run.

    `base.model` applies to the FANL variants only. Their `normalize` argument is always the
    variant's, so that `fanl` and its ablations have the paper's form under every recipe.
    """
    attention, arguments = VARIANTS[variant]
    if attention == "fanl":
        arguments = {**base.model, "normalize": False, **arguments}
    return Config.resolve(base, attention=attention, model=arguments, seed=seed)
