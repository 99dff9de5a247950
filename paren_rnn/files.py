"""The files of a run's directory, and safe ways to write and read one. This needs no TensorFlow."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, is_zipfile

from paren_rnn import InputError

SETTINGS_FILE = "settings.json"
METRICS_FILE = "metrics.csv"
CHECKPOINT_FILE = "checkpoint.npz"
FINGERPRINT_FILE = "record.npz"
MODEL_FILE = "model.keras"
UNHARDENED_FILE = "unhardened.keras"
LATEST_FILE = "latest.keras"
MODEL_FILES = (MODEL_FILE, UNHARDENED_FILE, LATEST_FILE)

HDF5_SIGNATURE = b"\x89HDF"
REBUILD_ADVICE = "build the model in Python, load its weights, and save it as a .keras file"
PARSE_ERRORS = ValueError, TypeError, LookupError, AttributeError, EOFError, BadZipFile, zlib.error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which then replaces `path`. A crash leaves no partial file there."""
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert any error from reading a run's file to an InputError that names the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{path.parent} is not a run directory: it has no {path.name}") from error
    except PARSE_ERRORS as error:
        raise InputError(f"{path} is corrupt, or was not written by a training run") from error


def resolve_model_path(path: str | Path) -> Path:
    """Return the local model file that a path or a run's directory refers to."""
    path = Path(path)
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise InputError(f"{path} has no {MODEL_FILE}: it is not a finished run's directory")
        path /= MODEL_FILE
    with path.open("rb") as file:
        is_hdf5 = file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE
        if path.name.endswith(".weights.h5"):
            raise InputError(f"{path} has only weights: {REBUILD_ADVICE}")
        if not is_hdf5 and (path.suffix != ".keras" or not is_zipfile(file)):
            raise InputError(f"{path} is not a .keras model, or it is truncated")
    return path
