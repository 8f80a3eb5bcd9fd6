import os
import re
import socket
import subprocess
import sys
import types
from pathlib import Path

import pytest
from text.samples import made_up_documents, small_tokenizer, stored_documents

from bertjax.commands.prepare import prepare
from bertjax.commands.vocab import vocab
from bertjax.core.errors import ConfigError, DataError
from bertjax.data.labeled.splits import read_splits
from bertjax.data.store import Store

TEXTS = [" ".join(sentences) for sentences in made_up_documents(60)]


requires_tfds = pytest.mark.skipif(sys.version_info >= (3, 15), reason="array-record has no build for Python 3.15")
# A connection attempt ends the process.
OFFLINE_SCRIPT = """
import os, socket, sys
socket.socket.connect = socket.getaddrinfo = lambda *_, **__: os._exit(3)
"""


@pytest.fixture
def built(tmp_path, monkeypatch):
    """A dataset built by tensorflow-datasets itself."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("TFDS reached for the network"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class MadeUp(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"title": tfds.features.Text(), "text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples(TEXTS[:50]), "test": self._generate_examples(TEXTS[50:])}

        def _generate_examples(self, texts):
            return ((index, {"title": "t", "text": text}) for index, text in enumerate(texts))

    builder = MadeUp(data_dir=tmp_path / "tfds", file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return builder.data_dir


@requires_tfds
def test_dataset_is_resolved_by_name_or_directory(built, tmp_path):
    pytest.importorskip("sentencepiece")
    vocab("tfds:made_up", 100, tmp_path / "vocab", kind="bpe")
    prepare("tfds:made_up", tmp_path / "vocab", tmp_path / "train")
    store = Store.open(tmp_path / "train")
    assert sorted(map(store.tokenizer.decode, stored_documents(store))) == sorted(map(str.lower, TEXTS[:50]))
    assert prepare(f"tfds:{built}@test", tmp_path / "vocab", tmp_path / "test")["documents"] == 10
    with pytest.raises(DataError, match="different text"):
        prepare("tfds:made_up@test", tmp_path / "vocab", tmp_path / "train")
    with pytest.raises(ConfigError, match="no split dev"):
        prepare("tfds:made_up@dev", tmp_path / "vocab", tmp_path / "dev")
    with pytest.raises(DataError, match="no built TFDS data set absent"):
        prepare("tfds:absent", tmp_path / "vocab", tmp_path / "absent")


@requires_tfds
def test_documented_steps_work_without_tensorflow_or_network(tmp_path, monkeypatch):
    pytest.importorskip("tensorflow_datasets")
    page = (Path(__file__).parents[2] / "docs" / "corpora.md").read_text("utf-8")
    section = page.partition("### TensorFlow Datasets")[2].partition("\n##")[0]
    script = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    source = re.search(r"bertjax prepare --text (\S+)", section)[1]
    (tmp_path / "corpus.txt").write_text("\n".join(TEXTS), "utf-8")
    (tmp_path / "build.py").write_text(OFFLINE_SCRIPT + script + 'assert "tensorflow" not in sys.modules')
    monkeypatch.setenv("TFDS_DATA_DIR", os.fspath(tmp_path / "tfds"))
    subprocess.run([sys.executable, "build.py"], cwd=tmp_path, check=True, timeout=120)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("TFDS opened a connection"))
    prepare(source, tokenizer := small_tokenizer(), tmp_path / "store")
    assert sorted(stored_documents(Store.open(tmp_path / "store"))) == sorted(tokenizer.encode(TEXTS))


@pytest.mark.parametrize(
    ("version", "message"),
    [((3, 14, 0), "is not installed. Run `pip install"), ((3, 15, 1), "on Python 3.15 .* array-record has no build")],
)
def test_missing_library_error_for_corpora_and_labeled_data(tmp_path, monkeypatch, version, message):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    monkeypatch.setattr("bertjax.data.readers.tfds.sys", types.SimpleNamespace(version_info=version), raising=False)
    with pytest.raises(ConfigError, match=message):
        prepare("tfds:any", small_tokenizer(), tmp_path / "store")
    with pytest.raises(ConfigError, match=message):
        read_splits("sst2", "tfds:any")
