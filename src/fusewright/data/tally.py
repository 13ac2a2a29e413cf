"""What became of a data file's records, for the user to read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from fusewright.data.names import fold
from fusewright.data.record import Record, list_names

MOST_REASONS = 20  # A template's complaint may quote the record, and so differ each time.
MOST_COLUMNS = 100


class Event(TypedDict):
    """Records that met one fate for one reason. A corpus's manifest stores it as JSON."""

    action: str  # "dropped", "cut" or "kept"
    reason: str
    count: int
    first: str  # The first one's place, without the data's path.


@dataclass
class Tally:
    source: str
    records: int = 0
    documents: int = 0
    events: dict[str, Event] = field(default_factory=dict)
    splits: dict[str, dict[str, int]] = field(default_factory=dict)  # Each one's rows, tokens and labels.
    stop_tokens: list[int] = field(default_factory=list)
    template_tokens: list[int] = field(default_factory=list)
    columns: dict[str, bool] = field(default_factory=dict)  # Whether each was used.
    sample: str = ""  # The first document, with what is trained on marked.

    def use(self, record: Record, used: Collection[str]) -> None:
        for name in record.fields:
            if (is_used := fold(name) in used) or len(self.columns) < MOST_COLUMNS:
                self.columns[name] = is_used or self.columns.get(name, False)

    def preview(self) -> list[str]:
        lines = [
            f"fields {title}: {list_names(found)}"
            for title, wanted in (("used", True), ("left out", False))
            if (found := [name for name, used in self.columns.items() if used == wanted])
        ]
        if self.sample:
            lines.append("the first record as the model sees it, with what is trained on in «»:")
            lines += [f"  {line}" for line in self.sample.split("\n")]
        return lines

    def note(self, action: str, reason: str, where: str) -> None:
        if f"{action}: {reason}" not in self.events and len(self.events) >= MOST_REASONS:
            reason = reason.partition(" (")[0]
        event: Event = {"action": action, "reason": reason, "count": 0, "first": where.removeprefix(self.source)}
        self.events.setdefault(f"{action}: {reason}", event)["count"] += 1

    def event_lines(self) -> list[str]:
        return [
            f"{event['action']} {_count(event['count'], 'record')}: {event['reason']} "
            f"(first: {self.source}{event['first']})"
            for event in self.events.values()
        ]

    def lines(self, row_length: int, uses: Mapping[str, str]) -> list[str]:
        dropped, cut = (sum(e["count"] for e in self.events.values() if e["action"] == a) for a in ("dropped", "cut"))
        lines = [
            f"read {_count(self.records, 'record')}: {_count(self.documents, 'document')} kept, "
            f"{dropped:,} dropped, {cut:,} cut"
        ]
        for name, title in uses.items():
            split, verb = self.splits[name], "trained on" if title == "train" else "scored"
            if not split["rows"]:
                lines.append(f"{title}: nothing")
                continue
            lines.append(
                f"{title}: {_count(split['tokens'], 'token')}, {split['labels']:,} {verb}, in "
                f"{_count(split['rows'], 'row')} of {row_length:,} "
                f"({1 - split['tokens'] / (split['rows'] * row_length):.1%} padding)"
            )
        if lone := sum(split["lone"] for split in self.splits.values()):
            lines.append(f"left out {_count(lone, 'token')} that would be alone in a row, with nothing to predict")
        return lines + self.event_lines()


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
