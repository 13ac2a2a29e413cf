import pytest

from tests.train.support import save_model, write_documents


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("data") / "documents.jsonl")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=2, tie_word_embeddings=True)
