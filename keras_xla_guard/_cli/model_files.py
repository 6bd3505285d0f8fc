"""Tells what kind of model a path holds, without TensorFlow."""

from __future__ import annotations

import json
import os
import pathlib
import zipfile

from keras_xla_guard._cli.refusal import Refusal, unreadable

KERAS, HDF5, SAVED_MODEL = "keras", "hdf5", "saved_model"
_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_KINDS = "a .keras file, an .h5 file or a SavedModel folder"


def kind_of(path: str) -> str:
    try:
        return _folder_kind(path) if os.path.isdir(path) else _file_kind(path)
    except OSError as error:
        raise unreadable(path, error) from None


def _folder_kind(path: str) -> str:
    names = set(os.listdir(path))
    if names.intersection(_GRAPHS):
        return SAVED_MODEL
    if {"config.json", "metadata.json"} <= names:
        return KERAS
    raise Refusal(f"{path} is not a SavedModel: it has no saved_model.pb.")


def _file_kind(path: str) -> str:
    with open(path, "rb") as file:
        start = file.read(64)
    if os.path.basename(path) in _GRAPHS:
        raise Refusal(f"{path} is one part of a SavedModel. Name the folder that holds it.")
    if start.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer. Fetch the model with `git lfs pull`.")
    if start.startswith(b"\x89HDF"):
        if not path.endswith((".h5", ".hdf5")):
            raise Refusal(f"{path} is an HDF5 file. Keras loads it only if its name ends in .h5.")
        return HDF5
    if not start.startswith(b"PK"):
        raise Refusal(f"{path} is not {_KINDS}.")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise Refusal(f"{path} is damaged or incomplete.") from None
    if "config.json" not in names:
        raise Refusal(f"{path} is a zip archive, but not {_KINDS}.")
    if not path.endswith(".keras"):
        raise Refusal(f"{path} is a Keras model. Keras loads it only if its name ends in .keras.")
    return KERAS


def is_of_keras_2(path: str, kind: str) -> bool:
    if kind == HDF5:
        import h5py

        with h5py.File(path, "r") as file:
            return str(file.attrs.get("keras_version", "")).startswith("2.")
    folder = pathlib.Path(path) if os.path.isdir(path) else zipfile.Path(path)
    metadata = folder / "metadata.json"
    version = metadata.exists() and json.loads(metadata.read_bytes()).get("keras_version")
    return str(version).startswith("2.")
