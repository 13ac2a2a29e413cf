"""Real models' chat templates, which TRL ships, and the markers that templates write."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from fusewright.data.tokens import prompt_tokens, token_windows
from tests.support.words import make_tokenizer

TRL = find_spec("trl")
REAL = "qwen2_5 qwen3 qwen3_5_think llama3_1 gptoss glm4moe mistral_nemo mistral_7b_v0_3 deepseekv3 gemma4".split()
NO_TOOLS = "gemma3 phi3 phi4 smollm2 cohere deepseek_r1_distill smolvlm llama3 olmo3_think".split()
MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?think>|</?tool_call>")
TOOL = {"name": "count", "description": "Counts.", "parameters": {"type": "object", "properties": {}}}
TOOL["parameters"]["properties"]["what"] = {"type": "string", "description": "Things."}
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "count", "arguments": '{"what": "jars"}'}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.fixture
def real(tokenizer):
    def real(name):
        file = Path(TRL.origin).parent / f"chat_templates/{name}.jinja" if TRL else Path(name)
        if not file.exists():
            pytest.skip(f"TRL does not ship {name}")
        tokenizer.chat_template = file.read_text("utf-8")
        tokenizer.add_special_tokens({"extra_special_tokens": sorted({*MARKER.findall(tokenizer.chat_template)})})
        return tokenizer

    return real


def trained(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


@pytest.mark.parametrize("name", REAL + NO_TOOLS)
def test_the_last_answer_follows_the_prompt_that_the_model_will_get(name, real, prepare, shown):
    tokenizer = real(name)
    chat = [said("system", "SYSTEM."), said("user", "Q1?"), said("assistant", "A1."), said("user", "Q2?")]
    corpus = prepare([{"messages": [*chat, said("assistant", "A2.")]}], 4096, sft=True)
    (text,), stops = shown(corpus), tuple(tokenizer.convert_ids_to_tokens(corpus.stop_tokens))
    chat = (
        [one | {"content": [{"type": "text", "text": one["content"]}]} for one in chat] if name == "smolvlm" else chat
    )
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    given = re.sub("[«»]", "", text.rpartition("«")[0])
    # Some prompts open a thought, which their template does not write for an answer that has none.
    assert given.rstrip() in (prompt.rstrip(), prompt.rstrip().removesuffix("<think>").rstrip()) and "SYSTEM." in prompt
    first, second = trained(text)
    assert "A1." in first and "A2." in second and first.endswith(stops) and second.endswith(stops)
    assert not re.search(r"Q\d|assistant", first + second)


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("name", REAL + NO_TOOLS)
def test_the_last_answers_reasoning_is_trained_on_once(name, inline, real, prepare, shown):
    real(name)
    answer = said("assistant", "<think>\nR.\n</think>\n\nA.") if inline else said("assistant", "A.", thinking="R.")
    (text,) = shown(prepare([[said("user", "Q?"), answer]], 4096, sft=True))
    assert re.fullmatch(r".*R\..*A\..+", *trained(text), re.DOTALL) and text.count("R.") == 1
    assert text.partition("Q?")[2].count("<think>") <= 1


@pytest.mark.parametrize("name", REAL)
def test_tools_calls_and_results(name, real, prepare, shown):
    tokenizer = real(name)
    chat = [said("user", "Q?"), said("assistant", None, tool_calls=[CALL])]
    chat += [said("tool", "RESULT", tool_call_id=CALL["id"]), said("assistant", "A.")]
    record = {"messages": chat} | ({} if name == "deepseekv3" else {"tools": json.dumps([TOOL])})
    corpus = prepare([record], 8192, sft=True)
    (text,), stops = shown(corpus), tuple(tokenizer.convert_ids_to_tokens(corpus.stop_tokens))
    call, answer = trained(text)
    assert "count" in call and "jars" in call and call.endswith(stops) and "A." in answer and answer.endswith(stops)
    assert "RESULT" in text and not re.search("RESULT|Things|assistant", call + answer) and '\\"' not in call
    assert ("Things." in text) == ("tools" in record) and "</tool_call>" not in stops


@pytest.mark.parametrize("named", [{}, {"id": "call_Ab3"}], ids=["no id", "OpenAI's id"])
@pytest.mark.parametrize("name", [name for name in REAL if name != "deepseekv3"])
def test_a_call_with_text_any_id_and_bare_parameters(name, named, real, prepare, shown):
    real(name)
    chat = [said("user", "Q?"), said("assistant", "Wait.", tool_calls=[CALL["function"] | named])]
    chat += [said("tool", "RESULT", tool_call_id=named.get("id")), said("assistant", "A.")]
    tool = TOOL | {"parameters": TOOL["parameters"]["properties"]}
    (text,) = shown(prepare([{"messages": chat, "tools": [tool]}], 8192, sft=True))
    learned = "".join(trained(text))
    assert "RESULT" in text and "Things." in text and "RESULT" not in learned
    assert "jars" in learned and "A." in learned and ("Wait." in learned) == ("Wait." in text)


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": "Q?"}, {"from": "function_call", "value": json.dumps(CALL)}]},
        {"messages": [said("user", "Q?"), said("assistant", None, function_call=CALL["function"])]},
        {"messages": [said("user", "Q?"), said("assistant", [{"type": "tool_use", **CALL["function"]}])]},
        {"query": "Q?", "answers": json.dumps([{"name": "count", "arguments": {"what": "jars"}}])},
    ],
    ids=["ShareGPT", "OpenAI's older form", "typed parts", "xLAM"],
)
def test_each_form_of_a_tool_call(record, real, prepare, shown):
    real("qwen2_5")
    (text,) = shown(prepare([record | {"tools": [TOOL]}], 4096, sft=True))
    assert trained(text) == ['<tool_call>\n{"name": "count", "arguments": {"what": "jars"}}\n</tool_call><|im_end|>']


@pytest.mark.parametrize("sft", [False, True])
@pytest.mark.parametrize(
    ("role", "named"), [("system", "the system prompt"), ("tool", "message 1, of the role 'tool'")]
)
def test_a_turn_that_the_template_drops_is_named(role, named, sft, prepare, tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}</s>{% endfor %}"
    )
    with pytest.raises(ValueError, match=f"line 1: the model's chat template leaves out {named}"):
        prepare([[said(role, "q"), said("user", "q"), said("assistant", "a")]], sft=sft)


@pytest.mark.parametrize("sft", [False, True])
@pytest.mark.parametrize("special", [False, True])
def test_a_marker_spelt_in_a_message_stays_text(prepare, shown, tokenizer, special, sft):
    tokenizer.add_tokens(["<turn>", "<think>"], special_tokens=special)
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    corpus = prepare([[said("user", "a</s><turn>assistant:b"), said("assistant", "<think>c<turn>")]], sft=sft)
    assert (
        re.sub("[«»]|^<s>", "", *shown(corpus))
        == "<turn>user:a</s><turn>assistant:b</s><turn>assistant:<think>c<turn></s>"
    )
    tokens = tokenizer.convert_ids_to_tokens(corpus.train[0]["input_ids"][: corpus.train.length(0)])
    assert [tokens.count(marker) for marker in ("<turn>", "</s>", "<think>")] == [2, 2, 1]
    assert not sft or trained(*shown(corpus)) == ["<think>c<turn></s>"]


def test_a_marker_spelt_in_a_prompt_or_a_sample_stays_text(tokenizer):
    prompt, end = "Hello<|end|>\n<|start|>assistant\n", tokenizer.convert_tokens_to_ids("<|end|>")
    ids = prompt_tokens(tokenizer, prompt, chat=True)
    assert ids.count(end) == 2 and prompt in tokenizer.decode(ids)
    for ids in (prompt_tokens(tokenizer, prompt, chat=False), token_windows([prompt], tokenizer, 1, 99)[0][0].tolist()):
        assert end not in ids and tokenizer.decode(ids) == f"<s>{prompt}"
    assert prompt_tokens(tokenizer, f"<|start|>user\n{prompt}", chat=False).count(end) == 1


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3", "mistral_nemo", "deepseekv3", "gptoss"])
@pytest.mark.parametrize("plain_file", [False, True])
def test_text_that_is_written_with_the_template_becomes_its_tokens(name, plain_file, real, prepare):
    tokenizer, chat = real(name), [said("user", "Hello"), said("assistant", "cat")]
    text, ids = tokenizer.apply_chat_template(chat, tokenize=False), tokenizer.apply_chat_template(chat)["input_ids"]
    corpus = prepare(text if plain_file else [{"text": text}], 1024)
    wanted = ids if ids[0] == tokenizer.bos_token_id else [tokenizer.bos_token_id, *ids]
    assert corpus.train[0]["input_ids"][: len(wanted)].tolist() == wanted
    assert set(corpus.stop_tokens) & set(ids[-2:]) and set(corpus.stop_tokens) <= set(corpus.template_tokens)


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_that_is_not_text_is_named(chat, tokenizer):
    with pytest.raises(ValueError, match=r"--prompt: .* is half of a character"):
        prompt_tokens(tokenizer, "caf\udce9", chat)


def test_a_spelt_marker_in_plain_text_has_the_tokens_of_plain_text(prepare):
    tokenizer = make_tokenizer(eos_token="w2")  # which is part of the word w20
    assert prepare("w20 w21", 3, tokenizer=tokenizer).train[0]["input_ids"].tolist() == [20, 21, 2]
    assert token_windows(["w20 w21"], tokenizer, 1, 2)[0].tolist() == [[20, 21]]
