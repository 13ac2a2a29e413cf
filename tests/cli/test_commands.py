import json
import re
from dataclasses import replace
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from fusewright.bench import results, training, workloads
from fusewright.cli import app
from fusewright.ops.cases import CASES
from fusewright.runtime import dispatch, toolchain
from fusewright.testing import environment
from fusewright.train import shapes
from tests.support.processes import run_python
from tests.train.support import chat, invoke, save_chat_model, write_chats

OPS = {case.op for case in CASES if case.use == "test"}


def test_doctor_gives_each_ops_backend_and_reasons(tmp_path):
    found = json.loads(run_python("-m", "fusewright", "doctor", "--json", FUSEWRIGHT_CACHE=str(tmp_path)).stdout)
    advice = found["extensions"]["fusewright_int8_cpu"]
    assert advice["state"] == "not built" and "`fusewright build" in advice["detail"] and "float32" in advice["detail"]
    assert not list(tmp_path.iterdir())
    assert found["problems"] == [] and found["versions"]["torch"] == torch.__version__
    first, cpu = found["devices"][0], found["devices"][-1]
    assert cpu["ops"].keys() == OPS
    with_kernels = [op for op in OPS if "triton" in dispatch.OPS[op].names and op != "attention"]  # it has SDPA too
    assert all(cpu["ops"][op]["backend"] == "torch" and cpu["ops"][op]["reasons"]["triton"] for op in with_kernels)
    assert {first["ops"][op]["backend"] for op in with_kernels} == {"triton" if torch.cuda.is_available() else "torch"}
    assert all(op in invoke("doctor") for op in OPS)


def test_version():
    assert invoke("--version") == f"fusewright {version('fusewright')}\n"


def test_doctor_survives_broken_pieces():
    with (
        mock.patch.object(environment, "visible_devices", side_effect=RuntimeError("the driver is too old")),
        mock.patch.object(toolchain, "find_nvcc", side_effect=OSError("no such folder")),
        mock.patch.object(toolchain, "package_version", return_value=None),
    ):
        output = invoke("doctor")
    assert all(text in output for text in ("the driver is too old", "no such folder", "not installed", "rms_norm"))


def test_demo_offline_says_so_and_trains_random_weights():
    small = {**shapes.SHAPES["SmolLM2-135M"], "num_hidden_layers": 1, "vocab_size": 256}
    with (
        mock.patch("transformers.AutoModelForCausalLM.from_pretrained", side_effect=OSError("no connection")),
        mock.patch.dict(shapes.SHAPES, {"SmolLM2-135M": small}),
    ):
        output = invoke("demo", "--steps", 4, "--tokens", 32, "--device", "cpu")
    assert "no connection" in output and "random weights" in output
    assert_ends_in_agreement(output)


def assert_ends_in_agreement(output):
    before, after = ([*map(float, re.search(rf"{row} +(\S+) +(\S+)", output).groups())] for row in ("before", "after"))
    assert after[0] < before[0] and [before[1], after[1]] == pytest.approx([before[0], after[0]], rel=2e-3)
    assert re.fullmatch(
        r"Patched, a step is .* times as fast, in .* memory, and the losses agree\.", output.splitlines()[-1]
    )


@pytest.mark.parametrize("sft", [[], ["--sft"], ["--4bit"]], ids=str)
def test_bench_races_a_users_model_on_their_data(sft, tmp_path):
    data = write_chats(tmp_path / "a.jsonl", *(chat("Jam?" * size, "Top shelf." * size) for size in (1, 2, 5)))
    flags = [
        "--model",
        save_chat_model(tmp_path / "m", vocab_size=262),
        "--data",
        data,
        "--steps",
        4,
        "--device",
        "cpu",
    ]
    assert_ends_in_agreement(invoke("bench", *flags, *sft))
    with mock.patch("fusewright.bench.own.patch", lambda model: setattr(model.model.norm, "variance_epsilon", 1e3)):
        result = CliRunner().invoke(app, ["bench", *map(str, flags), *sft])
    assert result.exit_code == 1 and "the losses differ" in result.output


@pytest.mark.parametrize("command", [[], ["train"], ["quantize"]], ids=str)
def test_help_shows_no_type_beside_a_plain_flag(command):
    assert "--help" in (output := invoke(*command, "--help")) and "bool" not in output.lower()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["demo", "--model", "tests/support"], "cannot load 'tests/support' as a folder"),
        (["demo", "--device", "tpu"], "tpu is not here"),
        (["bench", "softmax"], "softmax is not one of"),
        (["bench", "--against", "jax"], "jax is not one of"),
        (["build", "int4"], "int4 is not one of"),
        (["build", "--arch", "hopper"], "'hopper' is not a CUDA architecture"),
    ],
)
def test_bad_arguments_get_one_clear_message(args, message):
    result = run_python("-m", "fusewright", *args, check=False, HF_HUB_OFFLINE="1")
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def small_cases(device):
    rows = [next(case for case in CASES if case.op == op) for op in ("swiglu", "linear_cross_entropy")]
    return [replace(case, use="cpu" if device.type == "cpu" else "gpu") for case in rows]


def test_bench_prints_a_table_and_writes_json_and_a_plot(tmp_path, device):
    with mock.patch("fusewright.cli.bench.CASES", small_cases(device)):
        output = invoke("bench", "--against", "pytorch", "--out", tmp_path)
    assert "share of limit" in output and "swiglu 37x96" in output
    assert sorted(file.name for file in tmp_path.iterdir()) == ["ops.json", "ops.png"]
    assert (tmp_path / "ops.png").read_bytes().startswith(b"\x89PNG")
    for row in results.load(tmp_path / "ops.json")["rows"]:
        assert row["results"].keys() == {"fusewright", "pytorch"} and row["errors"]
        assert all(result["wall_ms"] > 0 and result["peak_mib"] > 0 for result in row["results"].values())


def test_bench_races_int8_against_floats(tmp_path, device):
    rows = [next(case for case in CASES if case.op == op) for op in ("int8_linear", "int8_rms_norm")]
    rows = [replace(case, use="cpu" if device.type == "cpu" else "gpu") for case in rows]
    with mock.patch("fusewright.cli.bench.CASES", rows):
        output = invoke("bench", "int8", "--against", "pytorch", "--out", tmp_path)
    assert "speed-up" in output and "Ops that emit 8 bits" in output
    for row in results.load(tmp_path / "int8.json")["rows"]:
        assert 0 < row["errors"]["fusewright"] <= 1 and row["results"]["pytorch"]["wall_ms"] > 0


def test_bench_times_nothing_that_is_wrong(tmp_path, device):
    def swiglu(gate, up):
        return gate * up

    wrong = replace(small_cases(device)[0], function=swiglu)
    with mock.patch("fusewright.cli.bench.CASES", [wrong]), pytest.raises(AssertionError, match="relative error"):
        invoke("bench", "--against", "", "--out", tmp_path)
    assert not list(tmp_path.iterdir())


def test_bench_everyday_races_padded_lora_steps(tmp_path):
    work = workloads.Workload("tiny", "SmolLM2-135M", 2, 8, 1, ("pytorch", "unsloth"))
    with mock.patch.object(workloads, "CPU", [work]):
        output = invoke("bench", "everyday", "--against", "pytorch", "--out", tmp_path, "--device", "cpu")
    (row,) = results.load(tmp_path / "everyday.json")["rows"]
    ours, stock = row["results"].values()
    assert "Everyday fine-tuning" in output and 16 <= row["tokens"] < 100 and ours["wall_ms"] > 0
    assert len(ours["losses"]) == 4 and ours["losses"] == pytest.approx(stock["losses"], rel=1e-4)


def test_bench_train_gives_each_contestant_a_process(tmp_path):
    rows = [training.Row("SmolLM2-135M", 1, 8, 3), training.Row("SmolLM2-135M", 1, 8, 3, 1, ("liger",), torch.bfloat16)]
    with mock.patch.object(training, "CPU_ROWS", rows):
        output = invoke("bench", "train", "--against", "pytorch", "--out", tmp_path, "--device", "cpu")
    row, lora = results.load(tmp_path / "train.json")["rows"]
    assert (lora["case"], list(lora["results"])) == ("SmolLM2-135M bfloat16 LoRA 1x8", ["fusewright"])
    assert "SmolLM2-135M 1x8" in output
    assert row["results"]["fusewright"]["losses"] == pytest.approx(row["results"]["pytorch"]["losses"], rel=1e-4)
