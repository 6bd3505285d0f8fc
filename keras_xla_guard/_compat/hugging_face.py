"""The private names of Hugging Face's `GenerationConfig`."""

from __future__ import annotations

from typing import Any

# The attributes that are not options.
METADATA = ("_commit_hash", "_from_model_config", "_original_object_hash", "transformers_version")


def follows_model_config(config: Any) -> bool:
    """transformers reads the options in `model.config` until the user edits this object."""
    return config._from_model_config and config._original_object_hash == hash(config)
