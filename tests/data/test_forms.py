"""The layouts of well-known data sets: whatever bears on the answer reaches the model, or the record is refused."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fusewright import DataError
from fusewright.data.corpus import Layout, prepare_corpus

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
LETTERS = "q\n\nA. x\nB. y"
LAYOUTS = {  # the record, the prompt, the answer
    "instruction and question": ({"instruction": "Be brief.", "question": "q", "answer": "a"}, "Be brief.\n\nq", "a"),
    "prompt and input": ({"prompt": "p", "input": "i", "completion": "a"}, "p\n\ni", "a"),
    "a prompt that holds its context": (
        {"prompt": "Read: Ann won the kettle at last. Who?", "context": "Ann won the kettle at last.", "response": "a"},
        "Read: Ann won the kettle at last. Who?",
        "a",
    ),
    "Alpaca": ({"instruction": "q", "input": "", "output": "a", "text": "### q\n### a"}, "q", "a"),
    "a passage named text": (
        {"text": "Ann won it.", "question": "Who?", "answer": "Ann"},
        "Who?\n\nAnn won it.",
        "Ann",
    ),
    "Dolly": ({"instruction": "q", "context": "c", "response": "a", "category": "closed qa"}, "q\n\nc", "a"),
    "FLAN": ({"inputs": "q", "targets": "a", "task": "word problems"}, "q", "a"),
    "SQuAD": (
        {"id": "5a7", "title": "T", "context": "c", "question": "q", "answers": {"text": ["a"], "answer_start": [4]}},
        "q\n\nc",
        "a",
    ),
    "BoolQ": ({"question": "q", "passage": "p", "answer": True}, "q\n\np", "true"),
    "a number": ({"question": "q", "answer": 42}, "q", "42"),
    "zero": ({"question": "q", "answer": 0}, "q", "0"),
    "an object": ({"input": "q", "output": {"name": "é"}}, "q", '{"name": "é"}'),
    "CNN/DailyMail": ({"article": "p", "highlights": "a", "id": "42c0"}, "p", "a"),
    "MMLU": ({"question": "q", "subject": "some law", "choices": ["x", "y"], "answer": 1}, LETTERS, "B. y"),
    "ARC": ({"question": "q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}, LETTERS, "B. y"),
    "HellaSwag": ({"ctx": "q", "endings": ["x", "y"], "label": "0", "activity_label": "Some act"}, LETTERS, "A. x"),
    "WinoGrande": ({"sentence": "q", "option1": "x", "option2": "y", "answer": "2"}, LETTERS, "B. y"),
    "a column for each choice": ({"question": "q", "A": "x", "B": "y", "answer": "A"}, LETTERS, "A. x"),
    "the choice's text": ({"question": "q", "options": {"A": "x", "B": "y"}, "answer": "y"}, LETTERS, "y"),
    "MATH": ({"problem": "q", "solution": "So 7.", "answer": "7", "level": "Level 1"}, "q", "So 7."),
    "a solution without its result": ({"problem": "q", "solution": "Add.", "answer": "7"}, "q", "Add.\n\n7"),
    "reasoning": ({"Question": "q", "Complex_CoT": "r", "Response": "a"}, "q", "<think>\nr\n</think>\n\na"),
    "a chat and its answer": ({"messages": CHAT[:1], "response": "a"}, "q", "a"),
    "one word as text": ({"instruction": "q", "text": "Hello", "output": "a"}, "q\n\nHello", "a"),
    "ARC's own files": (
        {"question": {"stem": "q", "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}]}, "gold": "B"},
        LETTERS,
        "B. y",
    ),
    "HellaSwag's halves": ({"ctx": "Q r", "ctx_b": "q", "endings": ["x"], "label": 0}, "Q r\n\nA. x", "A. x"),
    "MedQA": (
        {
            "question": "q",
            "options": [{"key": "A", "value": "x"}, {"key": "B", "value": "y"}],
            "answer": "y",
            "answer_idx": "B",
            "metamap_phrases": ["a woman"],
        },
        LETTERS,
        "y",
    ),
    "a place as a float": ({"question": "q", "choices": ["x", "y"], "answer": 1.0}, LETTERS, "B. y"),
    "ids under other names": ({"docId": "d-17", "seen": "2024-01-02", "question": "q", "answer": "a"}, "q", "a"),
    "AQuA": ({"question": "q", "options": ["A)x", "B)y"], "correct": "B"}, "q\n\nA)x\nB)y", "B)y"),
    "several right choices": ({"question": "q", "choices": ["x", "y"], "answer": [0, 1]}, LETTERS, "A. x\nB. y"),
    "an empty choice": ({"question": "q", "A": "", "B": "x", "C": "y", "answer": "B"}, "q\n\nA. \nB. x\nC. y", "B. x"),
    "MetaMathQA": ({"query": "q", "original_question": "Is it so, or not?", "response": "a"}, "q", "a"),
    "NuminaMath": ({"problem": "q", "solution": "a", "answer": "proof", "problem_is_valid": "Incomplete"}, "q", "a"),
    "Nemotron": ({"input": CHAT[:1], "output": "a", "reasoning": "off", "used_in_training": "Ultra"}, "q", "a"),
    "numbers that the question holds": (
        {"question": "3.5 less 4?", "x": 3.50, "y": [4], "answer": "a"},
        "3.5 less 4?",
        "a",
    ),
    "HelpSteer": (
        {"prompt": "q", "response": "a", "helpfulness": 3, "verbosity": 2, "docId": 7, "No.": 1, "qualityScore": 3},
        "q",
        "a",
    ),
    "a part of the answer": (
        {"question": "q", "answer": "So a.", "short_answer": "a", "answer_start": 3},
        "q",
        "So a.",
    ),
    "copies of a chat": (
        {
            "messages": [CHAT[0] | {"ts": 7, "function_call": {"name": None}}, {"role": "gpt", "content": "a b c d"}],
            "generation": "a b c d",
        },
        "q",
        "a b c d",
    ),
    "what the question does not name": ({"messages": CHAT, "x": 3, "lamp": True}, "q", "a"),
    "WildChat": (
        {
            "conversation": [
                CHAT[0] | {"state": "Provincia de Buenos Aires", "country": "Argentina", "turn_identifier": 7},
                CHAT[1] | {"header": {"user-agent": "A browser of some kind"}, "finish_reason": "stop", "text": "a"},
            ]
        },
        "q",
        "a",
    ),
    "a list as the answer": ({"question": "q", "answer": [2, 3]}, "q", "[2, 3]"),
    "an object as the answer": ({"question": "q", "answer": {"count": 3, "of": 4}}, "q", '{"count": 3, "of": 4}'),
    "OpenR1": ({"problem": "q", "solution": "It is so by hand.", "generations": ["b"], "messages": CHAT}, "q", "a"),
    "UltraFeedback": ({"prompt": "q", "chosen": CHAT, "rejected": CHAT, "messages": CHAT}, "q", "a"),
}


@pytest.fixture(autouse=True)
def plain(tokenizer):
    tokenizer.chat_template = PLAIN + PROMPT


def as_csv(*records):
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(records[0])
    for record in records:
        writer.writerow(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in record.values())
    return text.getvalue()


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, suffix, tmp_path, tokenizer, shown):
    (record, prompt, answer), path = LAYOUTS[layout], tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist([record]), path)
    else:
        path.write_text(as_csv(record) if suffix == "csv" else json.dumps(record), "utf-8")
    corpus = prepare_corpus(path, tokenizer, tmp_path / "out", Layout(128, sft=True))
    assert shown(corpus) == [f"[user]{prompt}<|end|>[assistant]«{answer}<|end|>»"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "record",
    [{"id": 0, "data": ["q", "a"]}, {"conversations": ["q", "a"]}, {"conversation": [{"input": "q", "output": "a"}]}],
    ids=["UltraChat", "LIMA", "Capybara"],
)
def test_turns_without_roles(prepare, shown, record, name):
    corpus = prepare(as_csv(record, record) if name == "a.csv" else [record] * 2, name=name, sft=True, pack=False)
    assert shown(corpus) == ["[user]q<|end|>[assistant]«a<|end|>»"] * 2


def test_squads_own_file(prepare, shown):
    asked = [{"question": q, "answers": [{"text": a} for a in answers]} for q, answers in (("q", "ab"), ("r", ""))]
    asked[1] |= {"is_impossible": True, "plausible_answers": [{"text": "d"}]}
    text = json.dumps({"version": "2", "data": [{"title": "T", "paragraphs": [{"qas": asked, "context": "c"}]}]})
    corpus = prepare(text, name="a.json", sft=True)
    assert shown(corpus) == ["[user]q\n\nc<|end|>[assistant]«a<|end|>»"]
    assert "first of several answers" in (lines := "\n".join(corpus.describe())) and "1 record: no answer" in lines


@pytest.mark.parametrize("sft", [True, False])
@pytest.mark.parametrize("name", ["system", "System Prompt"])
def test_a_system_field(prepare, shown, name, sft):
    assert "[system]s<|end|>[user]q" in shown(prepare([{name: "s", "messages": CHAT}], sft=sft))[0]


def test_a_wrappers_system_prompt_belongs_to_each_record(prepare, shown):
    text = json.dumps({"data": [{"prompt": "q", "completion": "a"}], "system": "s"})
    assert shown(prepare(text, name="a.json", sft=True))[0].startswith("[system]s")


def test_numbered_answers_are_counted_as_the_other_records_show(prepare, shown):
    records = [{"goal": "q", "sol1": "x", "sol2": "y", "label": label} for label in (1, 0)]
    assert [text.partition("«")[2] for text in shown(prepare(records, sft=True, pack=False))] == [
        "B. y<|end|>»",
        "A. x<|end|>»",
    ]
    with pytest.raises(ValueError, match="from 0 or from 1"):
        prepare(records[:1], sft=True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"instruction": "q", "word": "kettle", "output": "a"}, "'word' may bear .* --column instruction,output"),
        ({"question": "q", "rows": [["a b"]], "answer": "a"}, "'rows' may bear"),
        ({"messages": CHAT, "context": "a kettle"}, "'context' may bear"),
        *(
            ({"instruction": "q", name: "The kettle won the race.", "output": "a"}, f"'{name}' may bear")
            for name in ("content", "summary", "response", "answer", "conversation", "task", "source", "customer_info")
        ),
        ({"instruction": "q", "source": "水壶赢得了这场比赛", "output": "a"}, "'source' may bear"),
        ({"instruction": "q", "expression": "3+4*2", "output": "a"}, "'expression' may bear"),
        ({"instruction": "q", "target_language": "French", "output": "a"}, "'target_language' may bear"),
        *(
            ({"messages": CHAT, name: "French"}, f"'{name}' may bear")
            for name in ("instruction", "reasoning", "options")
        ),
        ({"messages": [CHAT[0] | {"content": "Double x."}, CHAT[1]], "x": 3}, "'x' may bear"),
        ({"question": "Is the lamp on?", "lamp": True, "answer": "Yes"}, "'lamp' may bear"),
        ({"messages": [CHAT[0] | {"content": "Is the lamp on?", "lamp": False}, CHAT[1]]}, "leaves out 'lamp'"),
        ({"question": "Add 5.", "x": -5, "answer": 0}, "'x' may bear"),
        ({"question": "Which of 2, 7, 8 make it?", "target": 9, "answer": "2, 7"}, "'target' may bear"),
        ({"question": "Who won?", "year": 2018, "answer": "France"}, "'year' may bear"),
        ({"question": "q", "search_results": "Spain won", "answer": "Spain won."}, "'search_results' may bear"),
        ({"problem": "q", "solution": "a", "answer": "7", "x": 1}, "'x' may bear.* --column problem,solution$"),
        ({"messages": [CHAT[0] | {"context": "a"}, CHAT[1], *CHAT]}, "leaves out 'context' of message 1"),
        ({"messages": [CHAT[0] | {"reasoning_content": ["Ask"]}, CHAT[1]]}, "leaves out 'reasoning' of message 1"),
        ({"question": "Double x.", "x": 3, "answer": 36}, "'x' may bear"),
        ({"question": "Is 13 larger?", "number": "3", "answer": "Yes"}, "'number' may bear"),
        ({"question": "Sort them.", "nums": [2, 1], "answer": "1, 2"}, "'nums' may bear"),
        ({"instruction": "Use the word.", "word": "kettle", "output": "The kettle won."}, "'word' may bear"),
        ({"messages": [CHAT[0], CHAT[1] | {"content": "Spain won."}], "context": "Spain"}, "'context' may bear"),
        ({"messages": CHAT, "hits": [{"snippet": "Spain won it at last."}]}, "'hits' may bear"),
        *(
            ({"messages": [CHAT[0] | {name: value}, CHAT[1]]}, f"leaves out '{name}' of message 1")
            for name, value in {
                "context": "Spain",
                "files": ["It was won by Spain."],
                "q": 3,
                "reasoning": "Ask",
                "task": "Say who won it.",
            }.items()
        ),
        ({"messages": [CHAT[0], CHAT[1] | {"refusal": "I will not say."}]}, "leaves out 'refusal' of message 2"),
        ({"messages": [CHAT[0] | {"tool_calls": [{"name": "f"}]}, CHAT[1]]}, "tool calls, but its role is 'user'"),
        ({"messages": CHAT, "character": "You are a pirate."}, "'character' may bear"),
        ({"messages": CHAT, "loss_mask": [0, 1]}, "'loss_mask' is a list"),
        ({"messages": CHAT[:1], "chosen": CHAT[1], "rejected": CHAT[1]}, "preference data"),
        ({"query": "q", "response": "a", "rejected_response": "b"}, "preference data"),
        ({"question": "q", "image_1": {"path": "1.png"}, "answer": "a"}, "'image_1'.*SFTTrainer"),
        ({"question": "q", "file_name": "a/1.png", "answer": "a"}, "'file_name'.*SFTTrainer"),
        ({"messages": CHAT, "images": ["a.png"]}, "'images'.*SFTTrainer"),
        ({"question": "q", "image": "a.png", "answer": "a"}, "'image'.*SFTTrainer"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference data.*DPOTrainer"),
        ({"prompt": "q", "completion": "a", "label": 0}, "'label' is 0"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "'weight' is 0.5"),
        ({"messages": CHAT, "tools": [{"name": "f"}]}, "template leaves out the record's tools"),
        ({"messages": CHAT, "documents": ["d"]}, "template leaves out the record's documents"),
        ({"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}, "a template's variables"),
        ({"messages": [CHAT[0], CHAT[1] | {"tool_calls": [{"name": "f"}]}]}, "leaves out a tool call of message 2"),
        ({"question": "q", "choices": ["x"], "label": -1}, "none of 1 choices"),
        ({"question": "q", "choices": {"text": ["x"], "label": None}, "answer": "E"}, "E is none of the choices A"),
        ({"question": "q", "choices": ["x"], "answer": 3}, "none of 1 choices"),
    ],
)
def test_what_cannot_reach_the_model_is_named(prepare, record, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{message}"):
        prepare([record], sft=True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("cases", "wanted"),
    [
        ([(["0", "4", "2"], 2), (["5", "0", "6"], 1)], ["C. 2", "B. 0"]),
        ([([1, 2], 1), ([3, 4], 0)], ["B. 2", "A. 3"]),
        ([(["41", "42"], 42), (["1", "0"], 1)], ["42", "1"]),
        ([(["O", "A"], "A"), (["x", "y"], "y")], ["A", "y"]),
    ],
)
def test_a_file_names_its_choices_in_one_way(prepare, shown, name, cases, wanted):
    records = [{"question": "q", "choices": options, "answer": answer} for options, answer in cases]
    corpus = prepare(as_csv(*records) if name == "a.csv" else records, name=name, sft=True, pack=False)
    assert [text.partition("«")[2].removesuffix("<|end|>»") for text in shown(corpus)] == wanted


def test_a_flag_is_the_question_where_nothing_else_differs(prepare):
    records = [{"id": n, "instruction": "Negate it.", "p": bool(n), "output": not n} for n in range(2)]
    with pytest.raises(DataError, match="'p' may bear"):
        prepare(records, sft=True)
    assert "2 documents" in prepare(records, sft=True, column="instruction,p,output").describe()[0]


@pytest.mark.parametrize("sft", [False, True])
def test_a_key_of_a_message_goes_to_a_template_that_writes_it(prepare, tokenizer, shown, sft):
    tokenizer.chat_template = PLAIN.replace("<|end|>", "{{ m.context if m.role == 'user' }}<|end|>") + PROMPT
    asked = CHAT[0] | {"context": "Spain"}
    assert "[user]qSpain<|end|>" in shown(prepare([[asked, CHAT[1]]], sft=sft))[0]
    with pytest.raises(DataError, match="leaves out 'context' of message 2"):
        prepare([[asked, CHAT[1] | {"context": "Peru"}]], sft=sft)


def test_without_a_template_all_of_a_chat_is_written(prepare, tokenizer, shown):
    tokenizer.chat_template = None
    chat = [CHAT[0] | {"context": "Spain", "id": 7}, CHAT[1] | {"tool_calls": [{"name": "f"}]}]
    (text,) = shown(prepare([{"messages": chat, "documents": ["d"]}], 512))
    assert '"text": "d"}]\nuser: q\ncontext: Spain\nassistant: a\ntool_calls: [{' in text and "7" not in text


@pytest.mark.parametrize("cells", ["\"['x', 'y']\",1", "['x' 'y'],1", ",\"{'text': ['a'], 'answer_start': [0]}\""])
def test_what_pandas_writes_for_a_list_is_no_text(prepare, cells):
    with pytest.raises(DataError, match="not JSON; save the data as JSON Lines"):
        prepare(f"question,choices,answers\nq,{cells}\n", name="a.csv", sft=True)


@pytest.mark.parametrize("record", [{"question": "Six sevens?", "answer": 42}, {"messages": CHAT[:1], "output": "x"}])
def test_an_answer_is_not_left_out_for_want_of_sft(prepare, record):
    with pytest.raises(DataError, match=r"'answer' would be left out|'output' may bear"):
        prepare([record])


def test_the_rows_of_many_conversations_are_not_one(prepare, shown):
    rows = [{"parent_id": None, "role": "prompter", "text": text, "deleted": text == "b"} for text in "ab"]
    with pytest.raises(DataError, match="the columns are 'parent_id'"):
        prepare(json.dumps(rows), name="a.json", sft=True)
    assert shown(prepare(json.dumps(rows), name="a.json")) == ["<s>«a</s>»"]


def test_anthropics_system_prompt_and_tools(prepare, tokenizer, shown):
    tokenizer.chat_template = "{% for t in tools or [] %}{{ t.function.parameters.type }}{% endfor %}" + PLAIN + PROMPT
    tools = [{"name": "f", "input_schema": {"type": "object"}}]
    record = {"system": [{"type": "text", "text": "s"}], "tools": tools, "messages": CHAT}
    assert shown(prepare([record], sft=True))[0].startswith("object[system]s<|end|>")


def test_a_fault_after_the_first_records_is_found_too(prepare):
    with pytest.raises(ValueError, match=r"line 1501: 'word' may bear"):
        prepare([{"prompt": "q", "output": "a"}] * 1500 + [{"prompt": "q", "word": "w", "output": "a"}], sft=True)


@pytest.mark.parametrize(
    ("record", "column", "prompt"),
    [
        ({"de": "w", "task": "q", "en": "a", "note": "n n"}, "task, DE,en", "q\n\nw"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "prompt,chosen", "q"),
        ({"prompt": "q", "chosen": CHAT, "rejected": CHAT}, "prompt,chosen", "q"),
        ({"messages": CHAT, "images": ["a.png"]}, "messages", "q"),
    ],
)
def test_the_user_may_name_the_fields(prepare, shown, record, column, prompt):
    assert shown(prepare([record], sft=True, column=column)) == [f"[user]{prompt}<|end|>[assistant]«a<|end|>»"]


OFF = [{"weight": 0}, {"train": False}, {"training": False}, {"loss": False}, {"masked": True}, {"label": False}]


@pytest.mark.parametrize("switch", OFF, ids=str)
def test_a_turn_that_is_switched_off_is_context(prepare, shown, switch):
    record = {"messages": [CHAT[0], {"role": "assistant", "content": "b", **switch}, *CHAT]}
    assert shown(prepare([record], sft=True)) == [
        "[user]q<|end|>[assistant]b<|end|>[user]q<|end|>[assistant]«a<|end|>»"
    ]
    with pytest.raises(ValueError, match="switched off, but without --sft"):
        prepare([record])


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("switch", [*OFF, {"kto_tag": False}], ids=str)
def test_a_record_that_is_switched_off_is_dropped(prepare, shown, switch, name):
    ((key, off),) = switch.items()
    records = [
        {"prompt": "q", "completion": text, key: state} for text, state in (("b", off), ("a", type(off)(not off)))
    ]
    corpus = prepare(as_csv(*records) if name == "a.csv" else records, name=name, sft=True)
    assert shown(corpus) == ["[user]q<|end|>[assistant]«a<|end|>»"]
    assert f"dropped 1 record: switched off by {key!r}" in corpus.describe()[-1]


def test_a_class_is_no_switch(prepare):
    assert "2 documents kept" in prepare([{"text": "a b", "label": label} for label in (0, False)]).describe()[0]
    records = [{"prompt": "q", "completion": "a", "label": label} for label in range(3)]
    assert "3 documents kept" in prepare(records, sft=True).describe()[0]


def test_the_preview_shows_the_fields_and_the_first_record(prepare):
    record = {"id": 7, "Question": "q\x1b[2J", "context": "c " * 900, "answer": "a", "source": "the web"}
    used, left, _, *text = prepare([record], 4096, sft=True).preview()
    assert (used, left) == ("fields used: 'Question', 'context', 'answer'", "fields left out: 'id', 'source'")
    assert (
        text[0] == r"  [user]q\x1b[2J" and text[-1].endswith("c <|end|>[assistant]«a<|end|>»") and len(text[-1]) < 600
    )


def test_a_spelt_start_token_is_not_doubled(prepare, shown):
    assert shown(prepare("<s>the cat")) == ["<s>«the cat</s>»"]
