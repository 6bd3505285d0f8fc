"""The whole jobs that are measured, as plain data."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    # A function of `benchmarks.job_scripts` or `benchmarks.ordinary_scripts`.
    script: str
    description: str
    contenders: tuple[str, ...] = ("unguarded", "guard")
    # A module from an optional extra.
    needs: str | None = None
    # Whether an earlier run of the same script has filled the guard's cache.
    has_a_cache: bool = False


JOBS = (
    Job("house-prices", "house_prices", "A regression on arrays, with validation and a bar"),
    Job("bandit", "contextual_bandit", "60 rounds of `predict` and `fit` on one row"),
    Job("signals", "generated_signals", "A classifier on a generator, with `TerminateOnNaN`"),
    Job("train-on-batch", "train_on_batch", "40 calls of `train_on_batch`"),
    Job("many-lengths", "many_lengths", "1,200 steps with 56 sequence lengths"),
    Job("cnn-folds", "cnn_folds", "Five folds of a CNN"),
    Job("unet-folds", "deterministic_unet_folds", "Three folds of a U-Net under op determinism"),
    Job("minilm", "minilm", "40 steps of fine-tuning MiniLM", needs="keras_hub"),
    Job("sparse-updates", "sparse_updates", "100 sparse updates of a 2M x 32 table"),
    Job("nuts", "nuts", "20 calls of NUTS with `jit_compile=True`", needs="tensorflow_probability"),
    Job("stopped-early", "stopped_early", "1,000 epochs, stopped after three"),
    Job("tuner-search", "tuner_search", "12 tuner trials of a dense model"),
    Job(
        "transformer-folds",
        "transformer_folds",
        "Five folds of a transformer",
        ("unguarded", "stock-xla", "guard"),
    ),
    Job("one-transformer", "one_transformer", "One of those folds"),
    Job("cached-transformer", "one_transformer", "The same, with a filled cache", has_a_cache=True),
    Job("ten-minutes", "ten_minutes", "10,000 steps of that transformer"),
)
