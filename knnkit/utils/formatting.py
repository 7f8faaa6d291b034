"""Phrases that error messages, notes and reports share."""

from collections.abc import Iterable

MAX_QUOTED_CHARACTERS = 40


def quote_text(value: object) -> str:
    """Return `value` as quoted text, truncated, with control characters escaped."""
    text = str(value)
    if len(text) > MAX_QUOTED_CHARACTERS:
        text = text[: MAX_QUOTED_CHARACTERS - 3] + "..."
    return repr(text)


def format_list(phrases: Iterable[str], max_count: int = 10) -> str:
    """Join the first `max_count` phrases with commas, and count the remainder.

    >>> format_list(map(repr, "abc"), 2)
    "'a', 'b' and 1 more"
    """
    phrases = list(phrases)
    text = ", ".join(phrases[:max_count])
    if len(phrases) > max_count:
        text += f" and {len(phrases) - max_count:,} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as '1 row', '2 rows' or '3 classes'."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"
