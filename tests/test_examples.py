import re
import runpy
from unittest import mock

import pytest

from tests.support.models import tiny
from tests.support.processes import ROOT
from tests.support.words import make_tokenizer


@pytest.mark.parametrize("name", ["dpo", "grpo", "distill"])
def test_example_runs_on_a_toy_model(tmp_path, capsys, name):
    tiny(num_hidden_layers=2, vocab_size=320).save_pretrained(tmp_path)
    make_tokenizer(eos_token="w2", pad_token="?").save_pretrained(tmp_path)
    with mock.patch("sys.argv", [name, str(tmp_path)]):
        runpy.run_path(str(ROOT / f"examples/{name}.py"))
    figures = [float(figure) for figure in re.findall(r"step \d+: \w+ (\d+\.\d+)", capsys.readouterr().out)]
    assert len(figures) >= 6 and (name == "grpo" or figures[5] < figures[0])
