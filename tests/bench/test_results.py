import pytest

from fusewright.bench import results
from fusewright.runtime.durable import write_file
from tests.support.processes import run_python


def test_failed_write_leaves_the_earlier_file_whole(tmp_path):
    path = tmp_path / "results.json"
    results.save(path, {"rows": [1]})

    def fail_half_way(temporary):
        temporary.write_text("{")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_file(path, fail_half_way)
    assert results.load(path) == {"format": 1, "rows": [1]} and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "message"), [("{", "is not JSON"), ('{"format": 2}', "format 2"), ("[]", "format None")]
)
def test_unreadable_results_name_the_file_and_the_cause(tmp_path, text, message):
    path = tmp_path / "results.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"results.json.*{message}"):
        results.load(path)


def test_docs_show_the_recorded_results():
    assert "up to date" in run_python("benchmarks/update_docs.py", "--check").stdout
