"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import contextlib
import functools
import json
import os
from pathlib import Path
from types import ModuleType

from jaxattn._support.text import to_text
from jaxattn.models._errors import CheckpointError, import_extra

ADAPTER_CONFIG = "adapter_config.json"
_FIXES = {
    "config.json": "a config.json, or a name such as HuggingFaceTB/SmolLM2-135M-Instruct",
    ADAPTER_CONFIG: "an adapter_config.json, or an adapter's name on the Hub",
}


class Files:
    """Finds files by name. Those on the Hub are downloaded when asked for, all from one commit."""

    def __init__(self, source: str | os.PathLike[str], config: str = "config.json") -> None:
        fix = f"Give a folder with {_FIXES[config]}."
        self.source = os.path.expanduser(source)
        self.revision: str | None = None
        if os.path.isdir(self.source):
            return
        if not isinstance(source, str) or os.path.exists(self.source):
            raise CheckpointError(f"{self.source!r} is not a folder. {fix}")
        hub = import_extra("huggingface_hub")
        try:
            self.revision = Path(hub.hf_hub_download(source, config)).parent.name
        except hub.errors.HFValidationError as error:
            raise CheckpointError(f"{source!r} is not a folder. {fix}") from error
        except hub.errors.GatedRepoError as error:
            raise CheckpointError(
                f"{source!r} is gated. Ask for access on its Hub page, then run `hf auth login`."
            ) from error
        except OSError as error:
            raise CheckpointError(
                f"{source!r} is not a folder, and the Hugging Face Hub did not supply it "
                f"({_reason(error)}). {fix}"
            ) from error

    def find(self, name: str) -> Path | None:
        """The path of a file, or None if the checkpoint has none of that name."""
        if self.revision is None:
            path = Path(self.source, name)
            if path.is_file():
                return path
            if path.is_symlink():
                raise CheckpointError(
                    f"{path} is a link to {path.readlink()}, which is not a file. To copy a model "
                    "out of the Hub's cache, follow its links, as `cp -rL` does."
                )
            return None
        hub = import_extra("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except OSError as error:
            if self._known_absent(hub, name):
                return None
            raise CheckpointError(
                f"{name} of {self.source!r} could not be downloaded ({_reason(error)})."
            ) from error

    def _known_absent(self, hub: ModuleType, name: str) -> bool:
        """Whether the local cache can tell, without the Hub, that there is no such file."""
        if hub.try_to_load_from_cache(self.source, name, revision=self.revision) is not None:
            return True  # It was asked for before.
        with contextlib.suppress(Exception):  # Older versions and caches keep no listing.
            listed = hub.get_cached_repo_tree(self.source, revision=self.revision)
            return all(file.path != name for file in listed)
        return bool(hub.is_offline_mode())  # Then the cache is all there is, as for transformers.

    def read_json(self, name: str) -> dict[str, object] | None:
        """The object in a JSON file (UTF-8, -16 or -32), or None if there is no such file."""
        path = self.find(name)
        if path is None:
            return None
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise CheckpointError(f"{path} is only a Git LFS pointer. Run `git lfs pull`.")
        try:
            text = to_text(data, "it", "surrogatepass")  # As json.loads reads bytes.
            content = json.loads(text, object_pairs_hook=functools.partial(_object, path))
        except CheckpointError:
            raise
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {str(error).rstrip('.')}.") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} must hold a JSON object.")
        return content


def _object(path: Path, pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A key that was added by hand would otherwise lose to the same one further down."""
    content: dict[str, object] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise CheckpointError(f"{path} gives {json.dumps(key)} two different values. Keep one.")
        content[key] = value
    return content


def _reason(error: OSError) -> str:
    response = getattr(error.__cause__, "response", getattr(error, "response", None))
    if response is not None:
        return f"HTTP {response.status_code}"
    return str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
