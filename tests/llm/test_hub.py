import json
import sys
from types import SimpleNamespace

import pytest

MODEL = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "n_head": 4}
FP8 = {"quantization": {"quant_algo": "FP8"}}


class HubError(Exception):
    def __init__(self, status=None):
        self.response = SimpleNamespace(status_code=status)


class NotFoundError(HubError): ...


class GatedError(NotFoundError): ...


class RevisionError(HubError): ...


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for huggingface_hub, so that no test touches the network."""

    def saved(file, contents):
        path = tmp_path / file.replace("/", "_")
        path.write_text(json.dumps(contents))
        return str(path)

    def ask(file, timeout):
        if mock.failure or file not in mock.files:
            raise mock.failure or HubError(404)

    def download(name, file, revision=None, **_):
        mock.downloads.append((name, revision, file))
        return saved(file, mock.files[file])

    def cached(name, file, revision=None):
        return (revision, file) in mock.cache and saved(file, mock.cache[revision, file])

    mock = SimpleNamespace(
        failure=None,
        files={"config.json": MODEL, "text/config.json": MODEL},
        cache={},
        downloads=[],
        errors=SimpleNamespace(
            HFValidationError=ValueError,
            GatedRepoError=GatedError,
            RepositoryNotFoundError=NotFoundError,
            RevisionNotFoundError=RevisionError,
        ),
        hf_hub_url=lambda name, file, revision=None: file,
        get_hf_file_metadata=ask,
        hf_hub_download=download,
        try_to_load_from_cache=cached,
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", mock)
    return mock


@pytest.mark.parametrize(
    ("given", "name", "revision"),
    [
        ("org/name", "org/name", None),
        ("gpt2@v1.0", "gpt2", "v1.0"),
        ("org/name@refs/pr/3", "org/name", "refs/pr/3"),
        ("hf://org/name@abc123", "org/name", "abc123"),
        ("https://huggingface.co/org/name/", "org/name", None),
        ("huggingface.co/org/name?library=transformers", "org/name", None),
        ("https://huggingface.co/org/name/tree/main", "org/name", "main"),
        ("https://huggingface.co/gpt2/tree/main", "gpt2", "main"),
        ("https://hf.co/org/name/blob/main/config.json#L3", "org/name", "main"),
        ("https://huggingface.co/org/name/blob/main/README.md", "org/name", "main"),
        ("https://huggingface.co/org/name/resolve/v2/config.json?download=true", "org/name", "v2"),
        ("https://huggingface.co/org/name/tree/refs%2Fpr%2F3", "org/name", "refs/pr/3"),
        ("https://huggingface.co/org/name/discussions/4", "org/name", None),
    ],
)
def test_only_the_configuration_is_fetched(cli, hub, given, name, revision):
    assert cli("model --json", given).json["heads"] == 4
    assert hub.downloads == [(name, revision, "config.json")]


def test_a_folder_of_a_repository(cli, hub):
    assert cli("model", "https://huggingface.co/org/name/tree/main/text").status == 0
    assert hub.downloads == [("org/name", "main", "text/config.json")]


def test_the_quantization_beside_it_is_fetched_too(cli, hub):
    hub.files["hf_quant_config.json"] = FP8
    assert cli("model org/name --json").json["weight_bits"] == 8


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (ConnectionError(), "the hub cannot be reached"),
        (GatedError(), "is gated"),
        (NotFoundError(), "no model of that name"),
        (RevisionError(404), "has no revision v9"),
        (HubError(404), "no config.json for org/name@v9"),
        (HubError(503), "status 503"),
    ],
)
def test_failures(cli, hub, failure, message):
    hub.failure, hub.cache = failure, {(None, "config.json"): MODEL}  # of another revision
    assert message in cli("model org/name@v9").error


@pytest.mark.parametrize("failure", [ConnectionError(), GatedError(401), NotFoundError(401)])
def test_a_cached_copy_serves_when_the_hub_is_down_or_refuses(cli, hub, failure):
    hub.failure = failure
    hub.cache = {(None, "config.json"): MODEL, (None, "hf_quant_config.json"): FP8}
    found = cli("model org/name --json").json
    assert found["weight_bits"] == 8 and any("local cache" in note for note in found["notes"])


@pytest.mark.parametrize("page", ["datasets/org/name", "spaces/org/name", "a/b/c/d", ""])
def test_other_pages_are_refused(cli, hub, page):
    assert "no model's page" in cli("model", f"https://huggingface.co/{page}").error


def test_a_hub_name_without_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "`pip install huggingface_hub`" in cli("model org/name").error
