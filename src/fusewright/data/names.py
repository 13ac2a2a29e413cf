"""What the names of fields mean, in the well-known public data sets. Each tuple has the preferred name first."""

import re
from typing import Any


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


CHATS = _names("messages conversations conversation chat dialog")
TEXTS = ("text", "content", "messages", "conversations")
SYSTEM = _names("system system_prompt system_message system_instruction sys_prompt")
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
REASONING = _names(
    "reasoning_content reasoning thinking thought cot complex_cot chain_of_thought reasoning_trace rationale "
    "explanation deepseek_reasoning"
)
ANSWERS = _names(
    "completion output response solution generated_solution canonical_solution deepseek_solution answer answers "
    "answers_spans outputs target targets assistant reply summary highlights sql a correct_answer final_answer "
    "expected_answer best_answer answerkey answer_key answer_idx answer_index correct_answer_num cop gold label"
)
PREFERENCES = _names(
    "chosen rejected response_a response_b response_j response_k chosen_response rejected_response response_0"
)
MEDIA = _names("image images img image_url image_urls image_path image_file video videos audio audios pixel_values")
TITLES = _names("title headline heading")

_ABOUT = re.compile(
    r"(.*_)?(u?u?ids?|guid|qid|idx|ind|index|key|hash|urls?|uri|links?|path|file|filename|name|source|src|origin|"
    r"dataset|subset|split|config|version|category|categories|class|type|kind|tags?|topics?|subject|domain|task|"
    r"lang|language|locale|level|difficulty|complexity|quality|licen[cs]e|author|annotator|model|generator|date|time|"
    r"timestamp|at|scores?|ratings?|rewards?|votes|count|length|tokens|meta|metadata|info|status|format|labels?)|"
    r"(unnamed|distractor|incorrect|num_|n_|is_|__).*"
)
_ADDRESS = re.compile(r"\s*(?=\S*[\d/:_@\\])[!-~]+\s*")


def fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(" \t\n\ufeff").casefold())


KNOWN = frozenset(
    (*CHATS, *TEXTS, *SYSTEM, *HISTORY, *TOOLS, *PROMPTS, *CONTEXTS, *CHOICES, *ANSWERS, *PREFERENCES, *TITLES)
)


def is_about_the_record(name: str) -> bool:
    """Whether a folded name is that of an id, a source, a category or the like."""
    return bool(_ABOUT.fullmatch(name[-80:]))


def is_address(text: str) -> bool:
    """An id, a link, a path or a date."""
    return len(text) < 2000 and bool(_ADDRESS.fullmatch(text))


def is_empty(value: Any) -> bool:
    """NaN counts, because pandas writes it for a missing text."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {} or value != value
