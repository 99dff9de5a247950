"""Load a saved model."""

import json
import zipfile
import zlib
from pathlib import Path

import keras
import numpy as np

from paren_rnn import InputError
from paren_rnn.files import resolve_model_path
from paren_rnn.introspection import summarize_error
from paren_rnn.legacy_formats import migrate_model


def load_model(path: str | Path) -> keras.Model:
    """Load a .keras or .h5 file, or the model in a run's directory, in Keras's safe mode."""
    path = resolve_model_path(path)
    try:
        model = keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
    except Exception as error:  # Keras has no single exception type for an unreadable file.
        raise InputError(f"{path}: {_diagnose_load_error(path, error)}") from error
    if not isinstance(model, keras.Model):
        raise InputError(f"{path} has a {type(model).__name__}, which is not a model")
    if not model.built:
        raise InputError(f"{path} has no weights: the model was saved before it was built")
    if not all(np.isfinite(weight).all() for weight in model.get_weights()):
        raise InputError(f"{path}: some of the model's weights are not finite")
    return migrate_model(model)


def _diagnose_load_error(path: Path, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:  # Keras wraps the errors that our layers raise.
        if isinstance(cause, InputError):
            return str(cause)
        cause = cause.__cause__ or cause.__context__

    if not zipfile.is_zipfile(path):
        return f"Keras 3 cannot load this HDF5 file as a model: {summarize_error(error)[:200]}"
    try:
        with zipfile.ZipFile(path) as archive:
            metadata = json.loads(archive.read("metadata.json"))
            archive.read("model.weights.h5")  # Reading verifies the checksum.
            config = json.loads(archive.read("config.json"))
    except KeyError, ValueError, zipfile.BadZipFile, zlib.error:
        return "the file is corrupt"
    if str(metadata.get("keras_version")).startswith("2."):
        return f"it is from Keras 2, and Keras 3 cannot load it: {summarize_error(error)[:200]}"
    if '"class_name": "Lambda"' in json.dumps(config):
        risk = "it has a Lambda layer, whose code safe mode does not run"
        return f"{risk}: if you trust the file, load it from Python"
    try:
        keras.saving.deserialize_keras_object(config, safe_mode=True)
    except Exception as config_error:  # Each layer has its own way to fail.
        if "Could not locate" in str(config_error):
            return "it has custom objects: load it from Python, with the code that defines them"
        return f"Keras cannot rebuild its layers: {summarize_error(config_error)[:200]}"
    return "its weights do not match the code: was a layer edited before or after it was saved?"
