"""From a model's name to a folder."""

from __future__ import annotations

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from mmhandoff.core.errors import InvalidRequestError

# No pickled weights and no code.
_SETTINGS = ["*.json", "*.jinja", "*.txt"]
_WEIGHTS = ["*.safetensors"]
_DUPLICATES = ["consolidated*"]  # Mistral's releases hold their weights twice


def model_folder(model: str, *, weights: bool = True) -> Path:
    """`model` is a folder, or a hub name, which is downloaded with progress on standard error."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = _download(model, _SETTINGS + _WEIGHTS if weights else _SETTINGS)
    if not (folder / "config.json").is_file():
        raise InvalidRequestError("model.not_found", f"{model!r} has no config.json")
    return folder


def _download(name: str, files: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=files, ignore_patterns=_DUPLICATES
            )
        )
    except HFValidationError:
        reason = "is neither a folder nor a hub name"
    except GatedRepoError:
        reason = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except RepositoryNotFoundError:
        reason = "is not a folder, and the hub has no public model of that name"
    except Exception as error:  # the hub's HTTP client, and so its errors, differ by release
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        reason = f"is not a folder, and could not be downloaded ({cause})"
    raise InvalidRequestError("model.not_found", f"{name!r} {reason}")
