"""A checkpoint's files, in a folder or on the hub. Only JSON and safetensors headers are read."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tensorlogic import _hub
from tensorlogic._files import StrPath, read_text
from tensorlogic.errors import FormatError


class StoredTensor(NamedTuple):
    # As safetensors spells it, such as `BF16` or `F8_E4M3`.
    dtype: str
    nbytes: int


class Repository:
    def __init__(self, source: StrPath) -> None:
        self._source, self._remote = source, _hub.parse(source)
        if self._remote:
            self.name, self.revision = self._remote.repo, self._remote.revision
            return
        path = Path(source).expanduser()
        if path.suffix.lower() == ".gguf":
            raise FormatError(f"'{source}' is a GGUF file. {_GGUF}")
        folder = path.parent if path.is_file() and path.name == "config.json" else path
        if not folder.is_dir():
            raise FormatError(
                f"'{source}' is not a folder with a config.json. For the hub, write owner/repo."
            )
        self.name, self.revision = str(folder), None

    def config(self) -> dict[str, Any]:
        """If there is no Transformers config, the error says what there is instead."""
        config = self.read("config.json", is_first=True)
        if config is None or not config.keys() & {"model_type", "architectures"}:
            raise FormatError(f"'{self._source}' {self._what_it_is(config)}")
        return config

    def read(self, file: str, is_first: bool = False) -> dict[str, Any] | None:
        """A JSON file, or `None` if there is none."""
        if (path := self._local_copy(file, is_first)) is None:
            return None
        try:
            content = json.loads(read_text(path), object_hook=_with_infinities)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"The {file} of '{self._source}' is not JSON: {error}.") from error
        if not isinstance(content, dict):
            raise FormatError(f"The {file} of '{self._source}' must hold a JSON object.")
        return content

    def _local_copy(self, file: str, is_first: bool) -> Path | None:
        if self._remote is None:
            return path if (path := Path(self.name, file)).exists() else None
        try:
            return Path(_hub.download(self._remote._replace(file=file)))
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            # With no connection, the files that the cache has are taken to be all that there are.
            # A mirror may not say why a file is missing.
            is_uncached = isinstance(error, hub_errors.LocalEntryNotFoundError)
            if is_uncached and not is_first and _hub.status_of(error) in (None, 404):
                return None
            raise self._unreadable(error, self._remote) from error

    def _unreadable(self, error: Exception, name: _hub.HubName) -> FormatError:
        return FormatError(f"Cannot read '{self._source}'. {_hub.reason(error, name)}")

    def tensors(self) -> dict[str, StoredTensor]:
        """Empty unless all the safetensors headers can be read. The config then has to do."""
        try:
            if self._remote is None or huggingface_hub.is_offline_mode():
                config = self._local_copy("config.json", is_first=True) or Path()
                found = huggingface_hub.get_local_safetensors_metadata(config.parent)
            else:
                found = huggingface_hub.get_safetensors_metadata(self.name, revision=self.revision)
        except Exception as error:
            # There may be none, or only some shards, or Git LFS pointers in their place.
            if self._remote and _hub.status_of(error) == 429:
                raise self._unreadable(error, self._remote) from error
            return {}
        return {
            name: StoredTensor(info.dtype, info.data_offsets[1] - info.data_offsets[0])
            for file in found.files_metadata.values()
            for name, info in file.tensors.items()
        }

    def _what_it_is(self, config: dict[str, Any] | None) -> str:
        if adapter := self.read("adapter_config.json"):
            base = adapter.get("base_model_name_or_path") or "its base model"
            return (
                f"is a PEFT adapter, and not a whole model. Plan {base}, to which it adds little."
            )
        if pipeline := self.read("model_index.json") or config:
            if "_class_name" in pipeline or config is None:
                return (
                    f"is a diffusers {pipeline.get('_class_name', 'pipeline')}, which does not "
                    "generate text. In Python, give its denoiser to pytorch.device_map."
                )
            return "has a config.json with no model_type. Save it with Transformers."
        files = self._files()
        if any(file.lower().endswith(".gguf") for file in files):
            return f"holds GGUF files. {_GGUF}"
        if "params.json" in files:
            return "is in Mistral's or Meta's own format. Use its copy for Transformers."
        if models := [file for file in files if file.endswith(".onnx")]:
            prefix = "hf://" if self._remote else ""
            return f"has no config.json. For its ONNX model, give {prefix}{self.name}/{models[0]}."
        return "has no config.json, so it is not a Transformers model. Check the name."

    def _files(self) -> list[str]:
        if self._remote is None:
            return sorted(path.name for path in Path(self.name).iterdir())
        try:
            return huggingface_hub.list_repo_files(self.name, revision=self.revision)
        except Exception as error:
            raise self._unreadable(error, self._remote) from error


_GGUF = (
    "GGUF is the format of llama.cpp, which is not planned here. "
    "Give the repository that it was made from, with a quantization such as nf4."
)


def _with_infinities(table: dict[str, Any]) -> Any:
    """Transformers writes infinity as `{"__float__": "Infinity"}`."""
    return float(table["__float__"]) if [*table] == ["__float__"] else table
