"""Downloads and their failures, through the real client and a loopback mock of the Hugging Face hub."""

import contextlib
import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from pretrained.test_weights import write_model

import bertjax
from bertjax.core import hub
from bertjax.core.errors import DataError
from bertjax.runs.loading import open_model
from bertjax.text.tokenizer import load_tokenizer

NAME, COMMIT = "someone/model", "1" * 40
MODULES = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pooling"}]
SETTINGS = {
    "modules.json": MODULES,
    "pooling/config.json": {"pooling_mode_cls_token": True},
    "sentence_bert_config.json": {"max_seq_length": 20},
    "config_sentence_transformers.json": {},
    "tokenizer_config.json": {"do_lower_case": False},
    "special_tokens_map.json": {"additional_special_tokens": ["w7"]},
}
ABSENT_FILES = ["tokenizer.json", "added_tokens.json"]


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlparse(self.path).path, self.server.files
        self.server.requests.append(path)
        prefix, status, headers = self.server.failure or (None, None, None)
        filename = path.partition(f"/resolve/{COMMIT}/")[2] or path.partition("/resolve/main/")[2]
        if prefix and path.startswith(prefix):
            self.send_content(b"", status, headers)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]
            self.send_content(json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.send_content(
                json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
            )
        elif filename in files:
            self.send_content(files[filename], headers={"ETag": hashlib.sha256(files[filename]).hexdigest()})
        else:
            self.send_content(b"", 404, {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def send_content(self, content, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    directory = write_model(tmp_path_factory.mktemp("model"))
    files = {path.name: path.read_bytes() for path in directory.iterdir()} | {"pytorch_model.bin": b"unused"}
    return files | {name: json.dumps(content).encode() for name, content in SETTINGS.items()}


def set_endpoint(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)


@pytest.fixture
def server(model_files, monkeypatch, tmp_path):
    """The mock hub, with an empty cache and no access token."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests, server.failure = dict(model_files), [], None
        set_endpoint(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub, "_snapshots", {}, raising=False)
        huggingface_hub.close_session()  # A session keeps the proxy settings that it was created with.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


def go_offline(monkeypatch):
    """As a new process with HF_HUB_OFFLINE=1."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub._snapshots.clear()


def download_single_files(filenames):
    """As transformers fills the cache: no file list, and a marker for each file that the model lacks."""
    for filename in filenames:
        with contextlib.suppress(RemoteEntryNotFoundError):
            hf_hub_download(NAME, filename)


def read_settings():
    model = open_model(NAME)
    return model.pooling.modes, model.max_length, model.tokenizer.cased, model.missing_modules


def test_download_resolves_one_commit_fetches_one_weight_format_and_reopens_offline(server, monkeypatch):
    assert read_settings() == (("cls",), 20, True, [])
    assert sum(path.startswith("/api/models") and "/tree/" not in path for path in server.requests) == 1
    assert not any(path.endswith(".bin") for path in server.requests)
    go_offline(monkeypatch)
    assert read_settings() == (("cls",), 20, True, [])


@pytest.mark.parametrize("filename", [*SETTINGS, "vocab.txt"])
def test_file_missing_from_partial_cache_is_named(server, monkeypatch, filename):
    download_single_files({*server.files, *ABSENT_FILES} - {filename})
    go_offline(monkeypatch)
    with pytest.raises(DataError, match=f"incomplete: it lacks {filename}.*HF_HUB_OFFLINE"):
        read_settings()


def test_partial_cache_with_file_list_is_rejected(server, monkeypatch):
    snapshot_download(NAME, ignore_patterns="modules.json")
    go_offline(monkeypatch)
    with pytest.raises(DataError, match=r"is incomplete.*HF_HUB_OFFLINE"):
        read_settings()


def test_partial_cache_is_completed_online_and_reports_server_errors(server):
    download_single_files({*server.files, *ABSENT_FILES} - {"modules.json"})
    server.failure = ("/", 503, {})
    with pytest.raises(DataError, match=r"lacks modules\.json.*HTTP 503"):
        read_settings()
    server.failure = None
    assert read_settings() == (("cls",), 20, True, [])


def test_uncached_weights_are_not_reported_as_absent(server, monkeypatch):
    download_single_files({*server.files, *ABSENT_FILES} - {"model.safetensors", "pytorch_model.bin"})
    go_offline(monkeypatch)
    with pytest.raises(DataError, match=r"incomplete: it lacks model\.safetensors"):
        read_settings()


def test_transformers_cache_suffices_when_no_other_file_is_needed(server, monkeypatch, tmp_path):
    config = json.loads(server.files["config.json"]) | {"architectures": ["BertForMaskedLM"]}
    server.files["config.json"] = json.dumps(config).encode()
    tokenizer_files = ["vocab.txt", "tokenizer_config.json", "special_tokens_map.json", *ABSENT_FILES]
    download_single_files(["config.json", "model.safetensors", *tokenizer_files])
    go_offline(monkeypatch)
    assert load_tokenizer(NAME).cased
    model = bertjax.load(NAME)
    assert model.tokenize(["w1"]) == [[2, 6, 3]]
    with pytest.raises(DataError, match=r"lacks modules\.json"):
        model.embed(["w1"])
    with pytest.raises(DataError, match=r"lacks modules\.json"):
        bertjax.export(NAME, out=tmp_path / "export")


@pytest.mark.parametrize(
    ("prefix", "status", "headers", "token", "message"),
    [
        (f"/{NAME}", 401, {"X-Error-Code": "GatedRepo"}, None, "is gated. Request access"),
        ("/", 403, {"X-Error-Code": "GatedRepo"}, "hf_test", "is gated. Request access"),
        ("/", 401, {}, None, "private or does not exist, and no access token"),
        (
            "/",
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            "hf_test",
            "rejected the access",
        ),
        ("/", 404, {"X-Error-Code": "RepoNotFound"}, "hf_test", "no model of that name that the access token may read"),
        ("/", 404, {"X-Error-Code": "RepoNotFound"}, None, r"no model of that name \(HTTP 404"),
        ("/", 403, {}, "hf_test", "denied access"),
        ("/", 403, {"X-Error-Message": "Access to this resource is disabled."}, None, "disabled this model"),
        ("/", 429, {}, None, "rate limit"),
        ("/", 503, {}, None, "HTTP 503"),
    ],
)
def test_http_failure_names_its_cause(server, monkeypatch, prefix, status, headers, token, message):
    server.failure = (prefix, status, headers)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(DataError, match=message):
        open_model(NAME)


def test_unreachable_hub_offline_mode_and_unwritable_cache_are_named(server, monkeypatch, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(DataError, match="Cannot write to the cache"):
        open_model(NAME)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "other_cache"))
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        set_endpoint(monkeypatch, closed_socket.getsockname()[1])
        with pytest.raises(DataError, match="is unreachable"):
            open_model(NAME)
    go_offline(monkeypatch)
    with pytest.raises(DataError, match="HF_HUB_OFFLINE forbids"):
        open_model(NAME)


@pytest.mark.parametrize("variable", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_very_large_timeout_still_downloads(server, monkeypatch, variable):
    monkeypatch.setattr(constants, variable, 10**12)
    assert load_tokenizer(NAME).cased
