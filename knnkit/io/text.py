"""Interpretation of one text value: missing-value markers, numbers, durations and normalization."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from decimal import Decimal
from functools import lru_cache

from knnkit.utils.formatting import format_list, quote_text

MISSING_MARKERS = frozenset({"", "?", "NA", "NaN", "nan", "N/A", "n/a", "#N/A", "NULL"})
BOOLEANS = {"false": 0, "true": 1}
SECONDS_PER_DAY = 86_400
NUMBER_PATTERN = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
CURRENCY_PATTERN = re.compile(
    r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺]|kr|zł|USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|INR|SEK|NOK|DKK|PLN|BRL|MXN"
    r"|ZAR|HKD|SGD|KRW|TWD|THB|MYR|IDR|VND|RUB|TRY|HUF|ILS|AED|SAR|NGN|ARS|CLP|CZK|RON|BGN|ISK|UAH|PKR|BDT"
    r"|LKR|EGP|KES|QAR|KWD|RMB)"
)

_DECIMAL_COMMA_PATTERN = re.compile(r"[+-]?[0-9]+,(?![0-9]{3}$)[0-9]+")
_DURATION_PATTERN = re.compile(
    r"(?P<sign>-?)(?:(?P<days>\d+) days?,? )?(?P<hours>\d{1,4}):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d))?(?P<fraction>[.,]\d+)? ?(?:(?P<meridiem>[AP])\.?M\.?)?",
    re.ASCII | re.IGNORECASE,
)
_SECONDS_BY_UNIT = {
    "d(?:ays?)?": SECONDS_PER_DAY,
    "h(?:(?:ou)?rs?)?": 3600,
    "m(?:in(?:ute)?s?)?": 60,
    "s(?:ec(?:ond)?s?)?": 1,
}
_UNIT_DURATION_PATTERN = re.compile(
    r"(?:PT)?(?=\d)" + "".join(rf"(?:(\d+(?:\.\d+)?) ?{unit},? ?)?" for unit in _SECONDS_BY_UNIT),
    re.ASCII | re.IGNORECASE,
)
_GROUPING_REMOVAL = str.maketrans("", "", ".,'’ \xa0\u202f")
_HOMOGLYPHS = {
    **dict.fromkeys(map(ord, "\xa0\u202f"), " "),
    **dict.fromkeys(map(ord, "\u200b\ufeff"), ""),
    **{0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)},  # Full-width letters and digits.
}


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    currency = CURRENCY_PATTERN.pattern
    grouped_digits = rf"[1-9][0-9]{{0,2}}(?:[{thousands}'’ \xa0\u202f][0-9]{{3}})+"
    if thousands == ",":
        grouped_digits += r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # India: 12,34,567.
    return re.compile(
        rf"(?:{currency}\s?(?=[+−-]))?(?P<sign>[+−-]?)(?:{currency}\s?)?(?=[{decimal}]?[0-9])"
        rf"(?P<integer>{grouped_digits}|[0-9]*)(?:[{decimal}](?P<fraction>[0-9]*))?"
        rf"(?:(?P<exponent>[eE][+−-]?[0-9]+)|\s?(?P<percent>%)|\s?{currency})?"
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def normalize_text(text: str) -> str:
    """Return `text` in NFC form, stripped, with no-break spaces and full-width characters as ASCII."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_HOMOGLYPHS)
    return text.strip()


def get_missing_markers(na_values: Collection[str] | None) -> frozenset[str]:
    """Return the texts that are missing values among labels or categories."""
    return MISSING_MARKERS if na_values is None else frozenset({"", *na_values})


def is_na_among_codes(texts: Collection[str], min_length: int) -> bool:
    """Return whether `texts` has "NA", and most other values are upper-case codes such as "EU"."""
    if "NA" not in texts:
        return False
    values = set(texts) - MISSING_MARKERS
    pattern = re.compile(rf"(?!TRUE|FALSE)[A-Z]{{{min_length},5}}(?:[0-9]|[-_][A-Z0-9]+)?")
    return 2 * sum(map(bool, map(pattern.fullmatch, values))) > len(values)


@lru_cache(4096)  # Detection asks about the same cells several times.
def is_number(text: str) -> bool:
    """Return whether `text` is a number under either decimal mark."""
    if NUMBER_PATTERN.fullmatch(text):
        return True
    return bool(_NUMBER_PATTERNS["."].fullmatch(text) or _NUMBER_PATTERNS[","].fullmatch(text))


def is_decimal_mark_proof(text: str, mark: str) -> bool:
    """Return whether `text` is a number under the decimal mark `mark` only."""
    if "." not in text and "," not in text:
        return False
    other_mark = "," if mark == "." else "."
    return bool(_NUMBER_PATTERNS[mark].fullmatch(text)) and not _NUMBER_PATTERNS[other_mark].fullmatch(text)


def parse_number(text: str, decimal: str) -> float | None:
    """Return the value of a number with optional grouping, currency or percent sign, or None.

    >>> parse_number("$1,200.50", "."), parse_number("12,5 %", ",")
    (1200.5, 0.125)
    """
    if decimal == "." and NUMBER_PATTERN.fullmatch(text):
        return float(text)
    if not (match := _NUMBER_PATTERNS[decimal].fullmatch(text)):
        return None
    digits = f"{match['integer'].translate(_GROUPING_REMOVAL)}.{match['fraction'] or ''}"
    exponent = "e-2" if match["percent"] else match["exponent"] or ""
    return float(f"{match['sign']}{digits}{exponent}".replace("−", "-"))


def parse_duration(text: str) -> float | None:
    """Return a time of day or a duration in days, or None.

    >>> parse_duration("18:00"), parse_duration("6:00 AM"), parse_duration("36:00:00")
    (0.75, 0.25, 1.5)
    """
    if not (match := _DURATION_PATTERN.fullmatch(text)):
        return None
    hours = convert_to_24_hours(int(match["hours"]), match["meridiem"])
    seconds = hours * 60 + int(match["minutes"])
    # With a fraction, two fields are minutes and seconds, as in 1:23.45.
    if match["seconds"] or not match["fraction"]:
        seconds = seconds * 60 + int(match["seconds"] or 0)
    fraction = float((match["fraction"] or "0").replace(",", "."))
    days = (int(match["days"] or 0) * SECONDS_PER_DAY + seconds + fraction) / SECONDS_PER_DAY
    return -days if match["sign"] else days


def parse_unit_duration(text: str, min_unit_count: int = 1) -> float | None:
    """Return a duration with at least `min_unit_count` time units in days, or None.

    >>> parse_unit_duration("1d 6h"), parse_unit_duration("100m", min_unit_count=2)
    (1.25, None)
    """
    if not (match := _UNIT_DURATION_PATTERN.fullmatch(text)):
        return None
    amounts = zip(match.groups(), _SECONDS_BY_UNIT.values(), strict=True)
    seconds = [float(amount) * unit_seconds for amount, unit_seconds in amounts if amount]
    return sum(seconds) / SECONDS_PER_DAY if len(seconds) >= min_unit_count else None


def convert_to_24_hours(hour: int, meridiem: str | None) -> int:
    """Return the hour on a 24-hour clock. `meridiem` starts with "A" or "P", or is None."""
    if meridiem is None:
        return hour
    return hour % 12 + (12 if meridiem[0] in "Pp" else 0)


@lru_cache(4096)
def make_value_key(text: str) -> int | Decimal | str:
    """Return a key that is equal for "+1", "1" and "1.0", and differs for 2**53 and 2**53 + 1."""
    if _DECIMAL_COMMA_PATTERN.fullmatch(text):
        text = text.replace(",", ".")
    exponent = text.lower().partition("e")[2]
    if len(text) > 40 or len(exponent) > 4 or not NUMBER_PATTERN.fullmatch(text):
        return text
    number = Decimal(text)
    return int(number) if abs(number) < 2**63 and number == int(number) else number


def make_boolean_key(text: str) -> int | Decimal | str:
    """Return `make_value_key` of the stripped text, but 0 for "false" and 1 for "true" in any case."""
    return BOOLEANS.get(text.strip().lower(), make_value_key(text.strip()))


def match_normalized[Value](
    texts: Iterable[str], known_values: Iterable[Value], label_case: str | None = None
) -> dict[str, Value]:
    """Map each text to the one known value that it equals, ignoring case, spaces and a final period."""

    def make_key(text: str) -> Hashable:
        text = "".join(normalize_text(text).split())
        # A model's values may have kept the quotes and escapes of its training file.
        text = text.replace("\\'", "'").strip("'").removesuffix(".")
        key = make_value_key(text if label_case == "keep" else text.casefold())
        # Codes such as 1.1 and 1.10 differ.
        return text if isinstance(key, Decimal) else key

    candidates = defaultdict(list)
    for value in known_values:
        candidates[make_key(str(value))].append(value)
    return {text: matches[0] for text in texts if len(matches := candidates[make_key(text)]) == 1}


def find_collisions(texts: Iterable[str], make_key: Callable[[str], Hashable]) -> list[list[str]]:
    """Return the groups of two or more texts that have the same key."""
    groups = defaultdict(list)
    for text in sorted(texts):
        groups[make_key(text)].append(text)
    return [group for group in groups.values() if len(group) > 1]


def format_collisions(groups: Iterable[list[str]]) -> str:
    """Return the result of `find_collisions` as a phrase."""
    return format_list(" and ".join(map(quote_text, group)) for group in groups)
