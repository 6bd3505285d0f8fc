"""A tiny classifier around each loss, metric and optimizer."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from benchmarks.sweep.recipe import Job, construct

_ROWS, _CLASSES = 8, 3
_REQUIRED: dict[str, Any] = {
    **dict.fromkeys(("recall", "precision", "specificity", "sensitivity"), 0.5),
    "num_classes": _CLASSES,
    "target_class_ids": [0, 2],
    "fn": keras.losses.huber,
}
# The default k of 5 would count every one of so few classes as a hit.
_METRIC_ARGUMENTS: dict[str, dict[str, Any]] = {
    "IoU": dict(sparse_y_pred=False),
    "MeanIoU": dict(sparse_y_pred=False),
    "SparseTopKCategoricalAccuracy": dict(k=2),
    "TopKCategoricalAccuracy": dict(k=2),
}


def loss_job(cls: type) -> Job:
    job = _transcriber() if cls.__name__ == "CTC" else _classifier(cls.__name__)
    job.loss = construct(cls, _REQUIRED)
    return job


def metric_job(cls: type) -> Job:
    job = _classifier(cls.__name__)
    arguments = _METRIC_ARGUMENTS.get(cls.__name__, {})
    if cls.__name__ in ("Mean", "Sum"):
        cls = _of_errors(cls)
    # Named, because Keras would number the second run's metric differently.
    job.metrics = [construct(cls, _REQUIRED, name="metric", **arguments)]
    return job


def _of_errors(reduction: type) -> type:
    """A reduction takes one tensor, but `compile` gives each metric two."""

    class OfErrors(reduction):
        def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
            super().update_state(keras.ops.abs(y_true - y_pred), sample_weight)

    return OfErrors


def optimizer_job(cls: type) -> Job:
    job, optimizers = _classifier(), keras.optimizers
    arguments: dict[str, Any] = {"learning_rate": 0.05}
    if cls.__name__ == "LossScaleOptimizer":
        arguments = {"inner_optimizer": optimizers.SGD(0.05)}
    elif cls.__name__ == "MultiOptimizer":
        choices = optimizers.OptimizerMap(optimizers.SGD(0.05), {".*bias": optimizers.Adam(0.05)})
        arguments = {"optimizer_map": choices}
    job.optimizer = construct(cls, {}, **arguments)
    return job


def _classifier(subject: str = "") -> Job:
    takes_labels = subject.startswith("Sparse") or subject in (
        "CategoricalGeneralizedCrossEntropy",
        "Circle",
        "IoU",
        "MeanIoU",
    )
    rng, batches = np.random.default_rng(0), []
    for _ in range(2):
        labels = rng.permutation(np.arange(_ROWS, dtype="int32") % _CLASSES)
        y = labels if takes_labels else np.eye(_CLASSES, dtype="float32")[labels]
        batches.append((rng.normal(size=(_ROWS, 4)).astype("float32"), y))
    inputs = keras.Input((4,))
    model = keras.Model(inputs, keras.layers.Dense(_CLASSES, "softmax")(inputs))
    return Job(model, batches, "sparse_categorical_crossentropy" if takes_labels else "mse")


def _transcriber() -> Job:
    rng, inputs = np.random.default_rng(0), keras.Input((5, 4))
    batches = [
        (rng.normal(size=(_ROWS, 5, 4)).astype("float32"), rng.integers(1, _CLASSES, (_ROWS, 2)))
        for _ in range(2)
    ]
    return Job(keras.Model(inputs, keras.layers.Dense(_CLASSES)(inputs)), batches)
