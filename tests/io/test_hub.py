"""Hub downloads, with the real client and a fake Hub server on the loopback interface."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import rage
from rage.io.hub import download_files
from rage.text.load import get_pinned_source

FIRST_COMMIT = "1" * 40
SECOND_COMMIT = "2" * 40
ADAPTER_COMMIT = "a" * 40
ERROR_RESPONSES = {  # The HTTP status and the X-Error-Code header, by repository name.
    "busy": (429, ""),
    "down": (503, ""),
    "gated": (403, "GatedRepo"),
    "absent": (401, "RepoNotFound"),
    "forbidden": (403, ""),
}


class FakeHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves the Hub's revision, tree and resolve endpoints from the `branches` and `commits` of its server."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        # The path is /owner/repo_name/endpoint/revision/filename, where the last three segments are optional.
        _, _, repo_name, endpoint, revision, filename = [*path.split("/"), "", "", ""][:6]
        branches = self.server.adapter_branches if repo_name == "adapter" else self.server.branches
        commit = branches.get(revision or "main", revision)
        if repo_name in ERROR_RESPONSES:
            return self.write_response(*ERROR_RESPONSES[repo_name])
        if commit not in self.server.commits:
            return self.write_response(404, "RevisionNotFound")
        files = self.server.commits[commit]
        if endpoint == "resolve":
            self.server.requested_files.add(filename)
            return self.write_response(200, body=files[filename], commit=commit)
        tree = [{"type": "file", "path": name, "size": len(body), "oid": "0" * 40} for name, body in files.items()]
        repo_info = {"id": f"us/{repo_name}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self.write_response(200, body=json.dumps(tree if endpoint == "tree" else repo_info).encode())

    do_HEAD = do_GET

    def write_response(self, status, error_code="", body=b"", commit=""):
        """Send an HTTP response with the headers that the Hub client reads. A HEAD request gets no body."""
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        """Disable the request log on standard error."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A fake Hub server that the client is configured to use. Tests fill `commits[commit][filename]` with bytes."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.branches = {"main": SECOND_COMMIT, "v1": FIRST_COMMIT}
        server.adapter_branches = {"main": ADAPTER_COMMIT}
        server.commits = {}
        server.requested_files = set()
        url = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.list_repo_files.__self__, "endpoint", url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("us/busy", "too many requests .*429"),
        ("us/down", "server error .*503"),
        ("us/gated", "us/gated is gated"),
        ("us/absent", "unknown model 'us/absent'"),
        ("us/forbidden", "denied access .*403"),
        ("us/model@v9", "us/model has no revision 'v9'"),
    ],
)
def test_load_reports_cause_of_hub_error(hub, name, message):
    with pytest.raises(ValueError, match=message):
        rage.load(name)


@pytest.mark.parametrize(
    ("filename", "message"),
    [
        ("pytorch_model.bin", "a pickle"),
        ("q4.gguf", "GGUF"),
        ("a.h5", "no model.safe"),
    ],
)
def test_load_rejects_unsupported_weight_format_from_hub_and_directory(hub, filename, message, tmp_path):
    hub.commits[SECOND_COMMIT] = {"config.json": b'{"model_type": "gpt2"}', filename: b"{}"}
    (tmp_path / filename).touch()
    for name in ("us/model", tmp_path):
        with pytest.raises(ValueError, match=message):
            rage.load(name)
    assert not list(tmp_path.glob("cache/**/*.bin"))


def test_download_files_shows_progress_only_when_downloading(hub, capfd, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # Makes the client show progress bars without a terminal.
    hub.commits[SECOND_COMMIT] = {"config.json": b"{}"}
    download_files("us/model", ["config.json"])
    assert "%" in capfd.readouterr().err
    assert (download_files("us/model", ["config.json"]) / "config.json").read_bytes() == b"{}"
    assert not capfd.readouterr().err.strip()


def publish_checkpoints(hub, directory):
    """Publish a different sharded GPT-2 at each of two commits. Return the embedding matrices by commit."""
    transformers = pytest.importorskip("transformers")
    tokenizer = rage.load("tang").tokenizer
    embeddings = {}
    for seed, commit in enumerate((FIRST_COMMIT, SECOND_COMMIT)):
        transformers.set_seed(seed)
        config = transformers.GPT2Config(vocab_size=tokenizer.vocab_size, n_positions=16, n_embd=8, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
        model.save_pretrained(directory / commit, max_shard_size="8KB")
        tokenizer.backend.save(str(directory / commit / "tokenizer.json"))
        hub.commits[commit] = {path.name: path.read_bytes() for path in (directory / commit).iterdir()}
        assert "model.safetensors.index.json" in hub.commits[commit]
        embeddings[commit] = model.transformer.wte.weight.tolist()
    return embeddings


def create_adapter_files(base_name):
    """Return the files of a rank-1 LoRA adapter for the model `base_name`, as bytes by filename."""
    prefix = "base_model.model.transformer.h.0.attn.c_proj"
    factors = {f"{prefix}.lora_A.weight": np.ones((1, 8)), f"{prefix}.lora_B.weight": np.ones((8, 1))}
    return {
        "adapter_config.json": json.dumps({"peft_type": "LORA", "base_model_name_or_path": base_name}).encode(),
        "adapter_model.safetensors": safetensors.numpy.save(factors),
    }


@pytest.mark.parametrize("name", ["us/model", "us/adapter"])
def test_load_rejects_unsupported_config_before_downloading_weights(hub, name):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "awq"}}
    hub.commits[SECOND_COMMIT] = {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"}
    hub.commits[ADAPTER_COMMIT] = create_adapter_files("us/model")
    with pytest.raises(ValueError, match="quantization_config"):
        rage.load(name)
    assert "config.json" in hub.requested_files
    assert not [filename for filename in hub.requested_files if filename.endswith(".safetensors")]


def test_load_names_adapter_and_base_when_base_is_missing(hub):
    hub.commits[ADAPTER_COMMIT] = create_adapter_files("us/absent")
    with pytest.raises(ValueError, match="us/absent, the base of the adapter us/adapter: unknown model"):
        rage.load("us/adapter")


@pytest.mark.parametrize("is_local", [False, True])
def test_load_pins_base_revision_of_adapter(hub, is_local, tmp_path):
    embeddings = publish_checkpoints(hub, tmp_path)
    files = create_adapter_files("us/model")
    hub.commits[ADAPTER_COMMIT] = files | hub.commits[FIRST_COMMIT]  # These weights must not be used as the base.
    for filename, content in files.items():
        (tmp_path / filename).write_bytes(content)
    name = tmp_path if is_local else "us/adapter"
    lm = rage.load(name, "float32")
    assert lm.revision.endswith(f"+{SECOND_COMMIT}")
    hub.branches["main"] = FIRST_COMMIT
    latest = rage.load(name, "float32")
    pinned = rage.load(get_pinned_source(lm), "float32")
    assert (latest.model.embedding.tolist(), latest.revision[-40:]) == (embeddings[FIRST_COMMIT], FIRST_COMMIT)
    assert (pinned.model.embedding.tolist(), pinned.revision) == (embeddings[SECOND_COMMIT], lm.revision)


def test_load_reads_cached_model_offline(hub, tmp_path, monkeypatch):
    embeddings = publish_checkpoints(hub, tmp_path)
    rage.load("us/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.commits.clear()
    assert rage.load("us/model", "float32").model.embedding.tolist() == embeddings[SECOND_COMMIT]


def test_load_uses_requested_revision_and_world_model_pins_it(hub, tmp_path):
    embeddings = publish_checkpoints(hub, tmp_path)

    def load_embedding(name):
        return rage.load(name, "float32").model.embedding.tolist()

    assert load_embedding("us/model@v1") == load_embedding(f"us/model@{FIRST_COMMIT}") == embeddings[FIRST_COMMIT]
    (tmp_path / "text.txt").write_text("白日依山\n" * 2000, encoding="utf-8")
    rage.fit(tmp_path / "text.txt", rage.load("us/model", "float16"), tmp_path / "world", tokens=256, steps=1)
    hub.branches["main"] = FIRST_COMMIT
    assert load_embedding("us/model") == embeddings[FIRST_COMMIT]
    assert load_embedding(tmp_path / "world") == embeddings[SECOND_COMMIT]
