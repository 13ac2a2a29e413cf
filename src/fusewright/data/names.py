"""What the names of fields mean, in the well-known public data sets. Each tuple has the preferred name first."""

import re
from functools import lru_cache
from typing import Any


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


ALWAYS_CHATS = ("messages", "conversations")
CHATS = (*ALWAYS_CHATS, "conversation", "chat", "dialog")
TEXTS = ("text", "content", *ALWAYS_CHATS)
SYSTEM = _names("system system_prompt system_message system_instruction sys_prompt systemprompt systeminstruction")
HISTORY = _names("history chat_history")
TOOLS = _names("tools functions")
OPTIONS = _names("documents chat_template_kwargs")
"""Other arguments of a chat template."""
PROMPTS = _names(
    "instruction instructions prompt question query problem user human request q question_stem sql_prompt goal "
    "premise hypothesis ctx sentence input inputs"
)
CONTEXTS = _names(
    "context contexts passage passages paragraph document article story background support hint table schema "
    "sql_context dialogue evidence knowledge text"
)
CHOICES = _names("choices options endings")
MESSAGE_REASONING = _names("reasoning_content reasoning thinking thought")
REASONING = MESSAGE_REASONING + _names(
    "cot complex_cot chain_of_thought reasoning_trace rationale explanation deepseek_reasoning cot_content exp"
)
ALWAYS_ANSWERS = _names(
    "completion output response solution generated_solution canonical_solution deepseek_solution answer answers "
    "answers_spans outputs target targets assistant reply summary highlights sql a correct_answer final_answer "
    "expected_answer best_answer answerkey answer_key answer_idx answer_index correct_answer_num cop gold"
)
ANSWERS = (*ALWAYS_ANSWERS, "label")
"""A `label` may instead judge the answer, or be a class."""
PREFERENCES = _names(
    "chosen rejected response_a response_b response_j response_k chosen_response rejected_response response_0 "
    "preferred_output non_preferred_output"
)
TITLES = _names("title headline heading")
ANNOTATIONS = _names(
    "original_question question_concept metamap_phrases supporting_facts correct_answers plausible_answers "
    "entry_point test seed used_in_training"
)
"""What public sets add to a record that is whole without it."""

_ABOUT = re.compile(
    r"(.*_)?(u?u?ids?|guid|qid|idx|ind|index|key|hash|urls?|uri|links?|path|file|filename|name|source|src|origin|"
    r"dataset|subset|split|config|version|category|categories|class|type|kind|tags?|topics?|subject|domain|task|"
    r"lang|language|locale|level|difficulty|complexity|quality|licen[cs]e|author|annotator|model|generator|date|time|"
    r"timestamp|at|scores?|ratings?|rewards?|votes|count|length|tokens|meta|metadata|info|status|format|labels?)|"
    r"(unnamed|distractor|incorrect|num_|n_|is_|__|ground_truth).*|.*_is_.*|.*fingerprint|"
    r"(sub)+(category|topic|domain)"
)
_MEASURE = re.compile(
    r"#?|(s\.?_?)?no\.|level_\d|.*_num|.*(score|(solve|pass|win)_rate|(token|word)count|(creat|updat)edat).*|"
    r"(.*_)?(no|nr|row|line|page|rank|turns?|round|epoch|instance|created|updated|identifier|counter|len|words|chars|"
    r"views|likes|(up|down)votes|stars|confidence|prob|similarity|perplexity|ppl|loss|latency|priority|"
    r"helpfulness|correctness|coherence|verbosity|toxicity|toxic|verified|flagged|approved|reviewed|accepted|correct|"
    r"redacted|embeddings?|mask|offsets?|top_[pk])|answer_(start|end)s?|(start|end)_positions?"
)
_OF_AN_ANSWER = re.compile(r"answer|output|respon|solution|completion|^(final_)?result$|^(correct|final|expected)$")
_NOT_IDS = ("paid", "bid", "valid", "grid")
_ASKED_FOR = re.compile(r"(target|tgt|to|output|response|answer)_(lang|language|format)")
_TAG_OR_TEXT = re.compile(r"source|src|task|subject|topic|(?!meta_)(.*_)?info|(.*_)?answer(key|_key|_idx|_index)?|gold")
_MEDIA = re.compile(r"(image|img|video|audio)s?(_?\d+|_(url|path|file|bytes)s?)?|pixel_values")
_MEDIA_FILE = re.compile(r".*\.(png|jpe?g|webp|gif|bmp|wav|mp3|flac|mp4)", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*(?=\S*[\d/:_@\\])[!-~]+\s*")


@lru_cache(1024)
def fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\n\ufeff").casefold())


KNOWN = frozenset(
    (*CHATS, *TEXTS, *SYSTEM, *HISTORY, *TOOLS, *PROMPTS, *CONTEXTS, *CHOICES, *ANSWERS, *PREFERENCES, *TITLES)
)


def is_about_the_record(name: str) -> bool:
    """Whether a folded name is that of an id, a source, a category or the like."""
    return bool(_ABOUT.fullmatch(name[-80:])) and not is_asked_for(name)


def is_an_id(name: str, value: Any) -> bool:
    """Under a name such as `docId`."""
    is_named = name.endswith(("id", "ref", "no", "number")) and name != "number" and not name.endswith(_NOT_IDS)
    return is_named and isinstance(value, (str, int)) and is_address(str(value))


def is_a_measure(name: str) -> bool:
    """Whether numbers under this name place or judge a record. Under another, they may be the question's."""
    return bool(_MEASURE.fullmatch(name[-80:]))


def may_repeat_the_answer(name: str) -> bool:
    is_named = name in (*ANSWERS, *REASONING, *HISTORY) or _OF_AN_ANSWER.search(name[-80:])
    return bool(is_named) and not is_asked_for(name)


def is_asked_for(name: str) -> bool:
    """Such as `target_language`."""
    return bool(_ASKED_FOR.fullmatch(name))


def is_a_heading(name: str) -> bool:
    """Whether a name, as it is spelt, ends as that of a title or an id does: `page_title`, `docId`."""
    last = fold(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).rpartition("_")[2]
    return last in (*TITLES, "slug") or is_about_the_record(last)


def may_be_a_tag(name: str) -> bool:
    """Whether some sets keep a word or two under this name, and others a part of the prompt."""
    return bool(_TAG_OR_TEXT.fullmatch(name[-80:]))


def is_media(name: str, value: Any) -> bool:
    is_file = name in ("file", "file_name", "filename") and isinstance(value, str) and _MEDIA_FILE.fullmatch(value)
    return bool(is_file or _MEDIA.fullmatch(name))


def is_address(text: str) -> bool:
    """An id, a link, a path or a date."""
    return len(text) < 2000 and bool(_ADDRESS.fullmatch(text))


def is_empty(value: Any) -> bool:
    """NaN counts, because pandas writes it for a missing text."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {} or value != value
