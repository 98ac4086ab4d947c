"""Model loading: bundled models, local directories, and Hugging Face Hub checkpoints and adapters."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rage.backend.dtypes import get_default_dtype
from rage.backend.mesh import make_mesh
from rage.io.files import read_json, read_optional_json
from rage.io.hub import download_files, list_files
from rage.models.hf_weights import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_WEIGHTS_NAME,
    GENERATION_CONFIG_NAME,
    WEIGHTS_PATTERN,
    read_checkpoint,
    read_model_config,
    require_weights,
)
from rage.models.lookahead_network import Predictor
from rage.models.lora import validate_adapter_config
from rage.models.model_directory import (
    BUNDLED_MODELS_DIRECTORY,
    MODEL_MANIFEST_NAME,
    compute_fingerprint,
    find_bundled_directory,
    read_model_manifest,
    restore_decoder,
)
from rage.text.language_model import LanguageModel
from rage.text.tokenizer import Tokenizer
from rage.text.tokenizer_files import TOKENIZER_FILES, read_tokenizer

HUB_IDS = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "distilgpt2": "distilbert/distilgpt2",
    "pythia-160m": "EleutherAI/pythia-160m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "smollm2-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
METADATA_FILES = [*TOKENIZER_FILES, "config.json", GENERATION_CONFIG_NAME, ADAPTER_CONFIG_NAME]
# "ADAPTER+REVISION": the suffix is the Hub commit of the adapter's base, or the fingerprint if the base is local.
PINNED_ADAPTER_PATTERN = re.compile(r"(.+)\+([0-9a-f]{40}|[0-9a-f]{16})")

type Fingerprints = tuple[str, str]  # Hashes of a decoder's weights, from `compute_stored_fingerprints`.


class ModelLocation(NamedTuple):
    """Where a model's files are. For a Hub model, `directory` holds only the files downloaded so far."""

    directory: Path
    source: str  # Bundled name, absolute path or Hub id.
    commit: str | None = None  # None unless the model is on the Hub.


def load(
    name: str | Path, dtype: Any = None, model_shards: int = 1, predictor: Predictor | None = None
) -> LanguageModel:
    """Load a pretrained model with its tokenizer. Nothing is unpickled, and no code from the checkpoint is run.

    Args:
        name: A bundled model such as "mini", an alias such as "gpt2", a Hub id, or a local directory. It may be a
            transformers checkpoint, a peft LoRA adapter, or the output of `rage train` or `rage fit`. "name@revision"
            selects a branch, tag or commit on the Hub. A `Path` is always a directory.
        dtype: The weights' dtype: float32, bfloat16, float16 or int8. The default is bfloat16 on TPUs and on GPUs that
            support it, and float32 elsewhere. int8 quantizes each matrix as it loads, and computes in the default.
        model_shards: Tensor parallel size: the number of devices over which each replica of the weights is sharded.
        predictor: The Flax module that was passed to `rage.fit`, if `name` is the output of such a call.

    Returns:
        The model, with its weights on the devices.
    """
    dtype = jnp.dtype(dtype or get_default_dtype(jax.local_devices()[0]))
    if dtype.name not in ("float32", "bfloat16", "float16", "int8"):
        raise ValueError(f"dtype must be float32, bfloat16, float16 or int8, not {dtype}")
    lm, _ = _load_model(name, dtype, make_mesh(model_shards))
    return replace(lm, predictor=predictor)


def get_pinned_source(lm: LanguageModel) -> str | None:
    """Return a name with which `rage.load` loads the decoder of `lm`, and an adapter's base, at the same revisions.

    The name is "id@revision" for a Hub model, "path+base_revision" for a local adapter with a Hub base, and otherwise
    `lm.source`: a path, the name of a model shipped with rage, or None if `lm` was not created by `rage.load`. If an
    adapter or its base is on the Hub, `lm.revision` is "ADAPTER+BASE", so a Hub adapter's name pins both.
    """
    if lm.source is None or lm.is_locally_trained:  # The output of `rage train` has no Hub revision to pin.
        return lm.source
    if Path(lm.source).is_absolute():
        # The pattern matches "ADAPTER+BASE", and group 2 is the revision of the base.
        pinned_adapter = PINNED_ADAPTER_PATTERN.fullmatch(lm.revision or "")
        return f"{lm.source}+{pinned_adapter[2]}" if pinned_adapter else lm.source
    return f"{lm.source.partition('@')[0]}@{lm.revision}"


def _load_model(name: str | Path, dtype: Any, mesh: Mesh | None) -> tuple[LanguageModel, Fingerprints]:
    """Load `name`, which is a rage model directory, a transformers checkpoint or a peft adapter.

    An adapter's name may end in "+REVISION", which pins its base model. A rage model directory has a manifest,
    rage.json.

    Returns:
        The model, and the fingerprints of its decoder: hashes of the weights, by which a manifest refers to them.
    """
    is_model_id = isinstance(name, str) and not Path(name).is_dir()
    pinned_adapter = PINNED_ADAPTER_PATTERN.fullmatch(str(name)) if is_model_id else None
    unpinned_name, base_revision = pinned_adapter.groups() if pinned_adapter else (name, None)
    location = _resolve_location(unpinned_name)
    if (location.directory / MODEL_MANIFEST_NAME).exists():
        return _load_model_directory(str(name), location, dtype, mesh)
    return _load_hf_checkpoint(str(name), location, base_revision, dtype, mesh)


def _load_model_directory(
    name: str, location: ModelLocation, dtype: Any, mesh: Mesh | None
) -> tuple[LanguageModel, Fingerprints]:
    """Load the output of `rage train`, which contains its decoder, or of `rage fit`, which refers to a base decoder.

    Either has a world model, a predictor of the decoder's hidden states. The manifest, rage.json, has the decoder's
    "config" or the base "decoder" name, a hash of the weights in "fingerprint", and final metrics in "figures".

    Returns:
        The model with the directory's world model, and two hashes of its decoder's weights: as stored and in float16.
    """
    directory = location.directory
    manifest = read_model_manifest(directory)
    if "figures" not in manifest:
        raise ValueError(f"the run in {directory} has not finished; rerun its command to resume it")
    if "fingerprint" not in manifest or not (manifest.get("config") or manifest.get("decoder")):
        raise ValueError(
            f'{directory / MODEL_MANIFEST_NAME} names no decoder; expected "fingerprint", and "config" or "decoder"'
        )
    fingerprint = manifest["fingerprint"]
    if "config" in manifest:
        decoder, fingerprints = restore_decoder(directory, dtype, mesh)
        tokenizer = Tokenizer.read(directory)
        # `fingerprint` is the model's revision, and `directory` its `world_directory`, from which the world model is
        # loaded on first use. `is_locally_trained` marks a decoder from `rage train`.
        lm = LanguageModel(
            decoder, tokenizer, name, fingerprint, directory, location.source, mesh, is_locally_trained=True
        )
        return lm, fingerprints

    base_name = manifest["decoder"]
    # The name of a model shipped with rage may refer to other weights in this release, so the fingerprint has priority.
    if _is_bundled_name(base_name) and (bundled_directory := find_bundled_directory(fingerprint)):
        base_name = bundled_directory.name
    base_lm, fingerprints = _load_model(base_name, dtype, mesh)
    if fingerprint not in fingerprints:
        raise ValueError(
            f"the world model in {directory} was fitted for another decoder than {base_lm.name}; "
            f"expected weights with the fingerprint {fingerprint}"
        )
    return replace(base_lm, name=name, world_directory=directory), fingerprints


def _load_hf_checkpoint(
    name: str, location: ModelLocation, base_revision: str | None, dtype: Any, mesh: Mesh | None
) -> tuple[LanguageModel, Fingerprints]:
    """Load the transformers checkpoint at `location`, or the peft adapter there with its base at `base_revision`.

    Weights on the Hub are downloaded first. `name` is the caller's name for the model, used in messages and results;
    `location.source` is the resolved Hub id or absolute path.

    Returns:
        The model, and two fingerprints of its decoder: hashes of its weights as stored and in float16, so that a copy
        in either dtype is recognized. `compute_fingerprint` instead hashes the weights as loaded.
    """
    adapter_directory = location.directory if (location.directory / ADAPTER_CONFIG_NAME).exists() else None
    if adapter_directory:
        base = _fetch_adapter(name, location, base_revision)  # The location of the adapter's base model.
    else:
        base = location
        _fetch_weights(name, location)
    # Tokenizer files in a separate adapter directory override those of the base.
    tokenizer = Tokenizer(*read_tokenizer(base.directory, None if base == location else adapter_directory))
    # The checkpoint may lack embeddings for the special tokens at the end of the tokenizer's vocabulary.
    decoder, fingerprints = read_checkpoint(
        base.directory, tokenizer.vocab_size, dtype, mesh, adapter_directory, tokenizer.num_trailing_special_tokens
    )
    # A fine-tuned checkpoint may declare its EOS token only in the tokenizer files.
    end_tokens = tuple(dict.fromkeys([*decoder.end_tokens, *tokenizer.end_tokens]))
    decoder = decoder.replace(config=replace(decoder.config, end_tokens=end_tokens))
    # The revision is the Hub commit, or a hash of local weights. If an adapter or its base is on the Hub, the
    # revisions of both are joined as "ADAPTER+BASE".
    revision = location.commit or compute_fingerprint(decoder)
    if adapter_directory and (location.commit or base.commit):
        revision = f"{revision}+{base.commit or compute_fingerprint(decoder)}"
    # rage bundles a world model, a predictor of hidden states for steering, for some known weights.
    world_directory = find_bundled_directory(*fingerprints)
    hf_configs = {file: read_optional_json(base.directory / file) for file in ("config.json", GENERATION_CONFIG_NAME)}
    lm = LanguageModel(
        decoder, tokenizer, name, revision, world_directory, location.source, mesh, hf_configs=hf_configs
    )
    return lm, fingerprints


def _fetch_adapter(name: str, adapter: ModelLocation, base_revision: str | None) -> ModelLocation:
    """Download the weights of the peft `adapter` and of its base model if needed, and return the base's location.

    `base_revision` overrides the revision in the adapter's config. `name` is the adapter's name in error messages.
    """
    adapter_config = read_json(adapter.directory / ADAPTER_CONFIG_NAME)
    validate_adapter_config(adapter_config)
    # As in transformers, full weights beside a local adapter are its base. On the Hub they may already include it.
    is_embedded = not adapter.commit and any(adapter.directory.glob(WEIGHTS_PATTERN))
    base_name = adapter.source if is_embedded else adapter_config.get("base_model_name_or_path")
    if not base_name:
        raise ValueError(f"{adapter.directory / ADAPTER_CONFIG_NAME} names no base_model_name_or_path")
    revision = base_revision or adapter_config.get("revision")
    if revision and not _is_local_directory(base_name):
        base_name = f"{base_name.partition('@')[0]}@{revision}"

    @contextlib.contextmanager
    def annotate_base_errors() -> Iterator[None]:
        """Prefix a `ValueError` with the names of the base and the adapter."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot load {base_name}, the base of the adapter {name}: {error}") from None

    with annotate_base_errors():
        base = _resolve_location(base_name)
        _validate_config(base_name, base)
    _download_files(adapter, ADAPTER_WEIGHTS_NAME)
    if not (adapter.directory / ADAPTER_WEIGHTS_NAME).exists():
        raise ValueError(f"the adapter {name} has no {ADAPTER_WEIGHTS_NAME}; save it as safetensors")
    with annotate_base_errors():
        _fetch_weights(base_name, base)
    return base


def _fetch_weights(name: str, location: ModelLocation) -> None:
    """Download a checkpoint's safetensors weights if it is on the Hub, after checking that its config is supported.

    Raises `ValueError`, which refers to the checkpoint as `name`, if `location` has no such weights.
    """
    _validate_config(name, location)
    _download_files(location, WEIGHTS_PATTERN)
    if not any(location.directory.glob(WEIGHTS_PATTERN)):
        require_weights(name, _list_model_files(location))


def _validate_config(name: str, location: ModelLocation) -> None:
    """Raise `ValueError` unless `location` has a config.json of a supported architecture. `name` is for messages."""
    if not (location.directory / "config.json").exists():
        # config.json is usually missing because the weights are in another format, such as GGUF. This raises an error
        # that names the format, unless there are safetensors weights.
        require_weights(name, _list_model_files(location))
    read_model_config(location.directory)  # Raises if config.json is missing or unsupported.


def _list_model_files(location: ModelLocation) -> list[str]:
    """Return the file names in the model's Hub repository, downloaded or not, or in its local directory."""
    return list_files(location.source) if location.commit else [path.name for path in location.directory.glob("*")]


def _download_files(location: ModelLocation, pattern: str) -> None:
    """Download the files that match the glob `pattern` into a Hub model's directory. A local model has no `commit`.

    `location.source` is "id" or "id@revision". The revision is replaced by `location.commit`, from which the config and
    tokenizer were downloaded, since a branch may have moved since then.
    """
    if location.commit:
        download_files(f"{location.source.partition('@')[0]}@{location.commit}", [pattern])


def _is_local_directory(name: str | Path) -> bool:
    """Return whether `name` is an existing directory, and not one of the aliases in `HUB_IDS`."""
    return name not in HUB_IDS and Path(name).is_dir()


def _is_bundled_name(name: str | Path) -> bool:
    """Return whether `name` is that of a model that is distributed with rage, such as "mini"."""
    return (
        isinstance(name, str)
        and name not in HUB_IDS
        and name.isalnum()
        and (BUNDLED_MODELS_DIRECTORY / name / MODEL_MANIFEST_NAME).exists()
    )


def _resolve_location(name: str | Path) -> ModelLocation:
    """Locate the model `name`: a bundled model, a local directory, or a Hub id or alias with an optional "@revision".

    Bundled names and aliases take precedence over directories. For a Hub model, only the config and tokenizer files are
    downloaded, to a snapshot directory whose name is the commit.
    """
    if _is_bundled_name(name):
        return ModelLocation(BUNDLED_MODELS_DIRECTORY / name, str(name))
    if _is_local_directory(name):
        return ModelLocation(Path(name).resolve(), str(Path(name).resolve()))
    if isinstance(name, Path):
        raise ValueError(f"the model directory {name} does not exist")
    repository, separator, revision = name.partition("@")
    source = HUB_IDS.get(repository, repository) + separator + revision
    directory = download_files(source, METADATA_FILES)
    return ModelLocation(directory, source, directory.name)
