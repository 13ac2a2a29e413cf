"""Two gloo ranks under torchrun match one process."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from fusewright.train.log import read_log
from fusewright.train.ranks import Ranks
from fusewright.train.recipe import Recipe
from fusewright.train.scratch import latest_step
from fusewright.train.shares import _OWN_ROWS
from fusewright.train.subject import Subject
from fusewright.train.tokenizer import byte_tokenizer
from tests.support.processes import run_python
from tests.support.tiny_models import tiny_config
from tests.train.support import assert_same_run, chat, interrupted, save_chat_model, save_model, train, write_chats

TOLERANCE = 2e-5
SCHEDULE = ("--steps", 4, "--tokens", 64, "--batch", 4, "--eval-every", 2, "--held-out", 0.1, "--device", "cpu")
WAYS = {"ddp": ("--accumulate", 2), "fsdp": ("--fsdp", "--gradient-checkpointing"), "split": ("--split-rows", 2)}
SUBJECTS = ("dense", "experts", "llama", "lora", "markers")
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
ENVIRONMENT["DS_ACCELERATOR"] = "cpu"  # Accelerate imports DeepSpeed if it is there, which else warns on every rank


def launcher(ranks=2):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}".split()


def torchrun(*args, ranks=2, **environment):
    return run_python(*launcher(ranks), *map(str, args), **ENVIRONMENT, **environment).stdout


def memory_rises(folder, kind, small, large, *flags, ranks):
    """The most that any rank's memory rises in each stage of one sharded step."""
    args = (folder, kind, small, large, *SCHEDULE, "--steps", 1, "--fsdp", "--gradient-checkpointing", *flags)
    output = torchrun("-m", "tests.train.peak_memory", *args, ranks=ranks, MALLOC_MMAP_THRESHOLD_="65536")
    rises = [json.loads(line) for line in output.splitlines()]
    assert len(rises) == ranks
    return {stage: max(rise[stage] for rise in rises) for stage in rises[0]}


@pytest.fixture(scope="module")
def flags(documents, llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("markers")
    mixture = save_chat_model(root / "model", "gpt_oss", num_hidden_layers=2, vocab_size=260)
    chats = write_chats(root / "chats.jsonl", *(chat(f"{n}?", "ab" * n) for n in range(1, 17)))
    subjects = {
        "dense": ("--preset", "tiny"),
        "experts": ("--preset", "tiny", "--experts"),
        "llama": ("--model", llama, "--learning-rate", 1e-3),
        "lora": ("--model", llama, "--learning-rate", 1e-2, "--lora", "--lora-rank", 1),  # a rank holds none of A
        "markers": ("--model", mixture, "--learning-rate", 1e-3, "--lora", "--sft", "--data", chats),
    }
    return {name: ("--data", documents, *subject, *SCHEDULE) for name, subject in subjects.items()}


@pytest.fixture(scope="module")
def runs(flags, tmp_path_factory):
    root, plan = tmp_path_factory.mktemp("ranks"), []
    balanced = save_chat_model(root / "balanced", "qwen3_moe", output_router_logits=True, max_position_embeddings=256)
    write_chats(root / "short.jsonl", chat("1?", "a"), chat("2?", "b"))

    def add(subject, out, *options, **outcome):
        plan.append({"args": [str(arg) for arg in (*flags[subject], "--out", root / out, *options)], **outcome})

    for subject in SUBJECTS:
        train(*flags[subject], "--out", root / subject)
        for way, options in WAYS.items():
            add(subject, f"{subject}-{way}", *options)
    train(*flags["lora"], "--4bit", "--out", root / "4bit")
    add("lora", "4bit-ddp", "--4bit")
    add("markers", "both", "--fsdp", "--split-rows", 2, "--offload", "--accumulate", 2)
    padded = ("--model", balanced, "--data", root / "short.jsonl", "--held-out", 0, "--batch", 1, "--steps", 2)
    for out, tokens in (("an empty share", 256), ("two shares", 40)):
        train(*flags["markers"], *padded, "--tokens", tokens, "--out", root / f"{out} on one")
        add("markers", out, *padded, "--tokens", tokens, "--split-rows", 2)
    add("dense", "thirds", "--split-rows", 3, error="a multiple of so many ranks")
    interrupted(2, *flags["experts"], "--out", root / "begun-on-one")
    add("experts", "begun-on-one", "--fsdp", "--resume")
    add("experts", "sharded", "--fsdp", stop=2)
    add("lora", "sharded-lora", "--fsdp", stop=2)
    add("lora", "sharded-lora", "--fsdp", "--resume")
    add("dense", "dense", "--resume")
    add("dense", "dense", error="a finished run")
    add("dense", "odd", "--batch", 3, error="pass a multiple of 2")
    (root / "plan.json").write_text(json.dumps(plan))
    torchrun("-m", "tests.train.two_ranks", root / "plan.json")
    return root


def test_two_ranks_match_one(flags, runs, subtests, tmp_path):
    """One test, so that pytest-xdist starts the ranks once."""
    for subject in SUBJECTS:
        for way in WAYS:
            with subtests.test(f"{subject} under {way}"):
                assert_same_run(runs / f"{subject}-{way}", runs / subject, TOLERANCE)
    with subtests.test("split rows on sharded weights"):
        assert_same_run(runs / "both", runs / "markers", TOLERANCE)
    for out in ("an empty share", "two shares"):
        with subtests.test(f"the routers' balance in split rows: {out}"):
            assert_same_run(runs / out, runs / f"{out} on one", TOLERANCE)
    with subtests.test("4-bit weights under ddp"):
        assert_same_run(runs / "4bit-ddp", runs / "4bit", TOLERANCE)
    with subtests.test("one rank's checkpoint resumes in shards"):
        assert_same_run(runs / "begun-on-one", runs / "experts", TOLERANCE)
    with subtests.test("adapters resume in shards"):
        assert_same_run(runs / "sharded-lora", runs / "lora-fsdp", 0)
    with subtests.test("each rank saves its half"):
        sizes = [path.stat().st_size for path in runs.glob("sharded/checkpoints/step-2/*.safetensors")]
        assert len(sizes) == 2 and sizes[0] == pytest.approx(sizes[1], rel=0.05)
    with subtests.test("shards resume on one rank"):
        train(*flags["experts"], "--out", shutil.copytree(runs / "sharded", tmp_path / "one"), "--resume")
        assert_same_run(tmp_path / "one", runs / "experts", TOLERANCE)
    with subtests.test("shards resume under the documented command"):
        output = torchrun(
            "-m", "fusewright", "train", *flags["experts"], "--fsdp", "--resume", "--out", runs / "sharded"
        )
        assert output.count("Resuming after step 2") == 1 and "2 ranks" in output
        assert_same_run(runs / "sharded", runs / "experts-fsdp", TOLERANCE)


def test_four_ranks_as_two_groups_with_uneven_shares(documents, tmp_path):
    model = save_model(tmp_path / "model", "qwen3_5_text")
    args = ("--model", model, "--data", documents, *SCHEDULE, "--tokens", 63, "--learning-rate", 1e-3)
    train(*args, "--out", tmp_path / "one")
    output = torchrun("-m", "fusewright", "train", *args, "--split-rows", 2, "--out", tmp_path / "four", ranks=4)
    assert "each row over 2" in output
    assert_same_run(tmp_path / "four", tmp_path / "one", TOLERANCE)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_no_rank_holds_a_sharded_model_whole(model_type, documents, llama, tmp_path):
    """It is stored in bfloat16, so that loading it converts every weight."""
    sizes = {"hidden_size": 512, "intermediate_size": 2560, "moe_intermediate_size": 256, "num_hidden_layers": 32}
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, **sizes), dtype=torch.bfloat16)
    model.save_pretrained(large := shutil.copytree(llama, tmp_path / "large"))
    flags = ("--data", documents, "--lora", "--lora-rank", 1)
    assert memory_rises(tmp_path, "--model", llama, large, *flags, ranks=4)["run"] < 0.6 * 4 * model.num_parameters()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_rank_holds_a_sharded_preset_whole(documents, tmp_path):
    """SGD has no state, so a rank's half of the weights and of the gradients make the model's size."""
    flags = ("--data", documents, "--optimizer", "sgd", "--tokens", 16, "--batch", 2, "--held-out", 0)
    rises = memory_rises(tmp_path, "--preset", "tiny", "large", *flags, ranks=2)
    size = (tmp_path / "second/model.safetensors").stat().st_size
    assert 0.4 * size < rises["building"] < 0.65 * size
    assert rises["writing"] < 0.15 * size and rises["run"] < 1.3 * size


@pytest.mark.parametrize("experts", [False, True], ids=["dense", "experts"])
def test_a_presets_shares_are_the_weights_that_its_seed_gives_whole(experts, tmp_path):
    def built(ranks):
        recipe = Recipe(tmp_path, tmp_path, preset="tiny", experts=experts, seed=7, fsdp=ranks.count > 1)
        return Subject(recipe, byte_tokenizer(), None, ranks).model.state_dict(keep_vars=True)

    cpu = torch.device("cpu")
    whole, shares = built(Ranks(cpu)), [built(Ranks(cpu, index, 3)) for index in range(3)]
    for name, wanted in whole.items():
        if ".layers." in name and wanted.dim() > 1:
            assert torch.equal(torch.cat([getattr(share[name], _OWN_ROWS) for share in shares]), wanted), name
        else:
            assert all(torch.equal(share[name], wanted) for share in shares), name


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be caught there")
def test_sigterm_to_torchrun_saves(flags, tmp_path):
    args = ("-m", "fusewright", "train", *flags["llama"], "--steps", 10**6, "--out", tmp_path)
    options = {"env": os.environ | ENVIRONMENT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *launcher(), *map(str, args)], **options) as process:
        try:
            assert any("held-out loss" in line for line in process.stdout)
        finally:
            process.terminate()
        output = process.stdout.read()
    step = read_log(tmp_path / "log.jsonl")[-1].step
    assert latest_step(tmp_path / "checkpoints") == step and f"Step {step} is saved" in output
