import shutil

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

from memplane.engine.config import ModelConfig
from memplane.engine.download import model_folder, weight_files


@pytest.fixture
def fetched(tiny_model, tmp_path, monkeypatch):
    """The cache's folder of a hub that offers the tiny model under any name."""

    def snapshot_download(name, revision, allow_patterns, ignore_patterns, local_files_only):
        if local_files_only and not any(tmp_path.iterdir()):
            raise LocalEntryNotFoundError(name)
        offered = [] if local_files_only else [path.name for path in tiny_model.iterdir()]
        for file in filter_repo_objects(offered, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            shutil.copy(tiny_model / file, tmp_path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, revision: tmp_path / file)
    return tmp_path


@pytest.mark.slow
def test_an_ingress_fetches_no_weights_and_a_replica_beside_it_still_gets_them(cpu_environment, fetched):
    from memplane.engine.protocols.app import Protocols

    assert Protocols(ModelConfig(name="org/tiny")).tokenizer.encode("Hello")
    assert not weight_files(fetched)
    assert weight_files(model_folder("org/tiny"))
