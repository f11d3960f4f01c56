"""Questions and answers that need no download, from the reference that ships with Python."""

from pydoc_data.topics import topics
from typing import Any


def answers(tokenizer: Any, most: int = 24) -> list[dict[str, list[int]]]:
    """Return a row for each topic. The answers differ in length, and only they have labels."""
    rows = []
    for number, (topic, text) in enumerate(sorted(topics.items())):
        paragraph = " ".join(text.split("\n\n", 1)[-1].split()[:most])
        question, answer = (
            tokenizer(part, add_special_tokens=False)["input_ids"]
            for part in (f"Explain {topic}.", f" {paragraph}")
        )
        answer = answer[: most - 5 * (number % 4)]
        rows.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
    return rows
