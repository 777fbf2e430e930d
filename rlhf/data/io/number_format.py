"""Format a workbook value as a spreadsheet displays it. The format codes are in ECMA-376 part 1, 18.8.31."""

import calendar
import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL)
CONDITION = re.compile(r"\[([<>]=?|<>|=)\s*(-?\d*\.?\d+)\]")
COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
DIGITS = ("0", "#", "?")
SECONDS = {"h": 3600, "m": 60, "s": 1}
EPOCH = datetime(1899, 12, 30)
# A locale, such as [$-407] or [$-de-DE], that is neither English nor the viewer's own.
FOREIGN = re.compile(r"\[\$[^\]-]*-(?!([0-9a-f]*09|f[48]00|en\b[^\]]*|x-sys\w*)\])", re.IGNORECASE)
BUILT_IN = {
    # These two follow the viewer's regional settings, which no workbook records.
    "mm-dd-yy": "yyyy-mm-dd",
    "m/d/yy h:mm": "yyyy-mm-dd h:mm",
    # openpyxl's table lacks their separators.
    "mmss.0": "mm:ss.0",
    r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)': r'"$"#,##0.00;"$"\(#,##0.00\);"$"-',
}

type Tokens = list[str]


def format_text(value: str, code: str) -> str:
    section = _sections(code)[-1]
    return "".join(value if token == "@" else _literal(token) for token in section) if "@" in section else value


def format_number(value: float, code: str) -> str:
    tokens, signed = _section_for(value, code)
    size = Decimal(abs(value) if isinstance(value, int) else f"{abs(value):.15g}") * 100 ** tokens.count("%")
    kinds = [token.lower() for token in tokens]
    if "general" in kinds:
        bare = f"{size:f}" if isinstance(value, int) or -10 < size.adjusted() < 15 else f"{size:E}"
        shown = "".join(bare if token.lower() == "general" else _literal(token) for token in tokens)
    elif "e+" in kinds or "e-" in kinds:
        shown = _scientific(size, tokens, kinds.index("e+" if "e+" in kinds else "e-"))
    elif "/" in tokens and re.search(r"[#?]/[#?1-9]", "".join(tokens)):
        shown = _fraction(size, tokens)
    else:
        shown = _decimal(size, tokens)
    return "-" * bool(signed and value < 0 and re.search("[1-9]", shown)) + shown.strip()


def format_date(value: date | time | timedelta, code: str) -> str:
    tokens = [token for token in _sections(code)[0] if token != "@"]
    kinds = [token.lower() for token in tokens]
    in_words = any(re.fullmatch("m{3,}|d{3,}|[abeg]", kind) for kind in kinds)
    if "general" in kinds or (in_words and FOREIGN.search(code)):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, time):
        value = datetime.combine(EPOCH, value)
    elif not isinstance(value, datetime | timedelta):
        value = datetime.combine(value, time())
    elapsed, places = value if isinstance(value, timedelta) else value - EPOCH, min(kinds.count("0"), 3)
    step = timedelta(seconds=10**-places)
    moment = EPOCH + (abs(elapsed) + step / 2) // step * step
    fraction = iter(f"{moment.microsecond:06}")
    parts = [next(fraction, "0") if kind == "0" else _date_part(moment, kinds, i) for i, kind in enumerate(kinds)]
    shown = "".join(_literal(token) if part is None else part for token, part in zip(tokens, parts, strict=True))
    return "-" * (elapsed < timedelta()) + shown.strip()


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[Tokens]:
    """Split a format code into its sections, which apply to positive numbers, negative numbers, zero and text."""
    sections: list[Tokens] = [[]]
    for token in TOKEN.findall(BUILT_IN.get(code, code) or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _section_for(value: float, code: str) -> tuple[Tokens, bool]:
    """The section that applies, and whether to add a minus sign. A section for negative numbers writes its own."""
    sections = [section for section in _sections(code)[:3] if "@" not in section] or [["General"]]
    tests = [next(filter(None, map(CONDITION.fullmatch, section)), None) for section in sections]
    implied = [(">" if len(sections) == 3 else ">=", 0.0), ("<", 0.0)]
    for section, test, default in zip(sections[:-1], tests, implied, strict=False):
        relation, limit = (test[1], float(test[2])) if test else default
        if COMPARE[relation](value, limit):
            return section, not (relation.startswith("<") and relation != "<>" and limit <= 0)
    return sections[-1], len(sections) == 1 or any(tests)


def _literal(token: str) -> str:
    """The text that a token displays. Colours, conditions and alignment padding display nothing."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in '"\\':
        return token[1:-1] if token[0] == '"' else token[1]
    return "" if len(token) > 1 and token[0] in "[_*" else token


def _rounded(size: Decimal, places: int) -> Decimal:
    return size.quantize(Decimal(10) ** -places, ROUND_HALF_UP, Context(MAX_PREC))


def _places(tokens: Tokens) -> int:
    return sum(token in DIGITS for token in tokens)


def _at_point(tokens: Tokens) -> tuple[Tokens, Tokens]:
    point = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:point], tokens[point:]


def _decimal(size: Decimal, tokens: Tokens) -> str:
    if not _places(tokens):
        return "".join(map(_literal, tokens))
    # A comma between digits separates thousands, and each one after the last digit divides by a thousand.
    shape = "".join("0" if token in DIGITS else token if token in ".," else " " for token in tokens)
    commas = {i for matched in re.finditer("(?<=0),+", shape) for i in range(*matched.span())}
    size /= 1000 ** sum(map(len, re.findall("(?<=0),+(?![0,])", shape)))
    before, after = _at_point([token for i, token in enumerate(tokens) if i not in commas])
    whole, _, decimals = f"{_rounded(size, _places(after)):f}".partition(".")
    digits = iter(decimals.rstrip("0"))
    tail = "".join(next(digits, "0" * (token == "0")) if token in DIGITS else _literal(token) for token in after)
    return _integer(whole.lstrip("0"), before, grouped="0,0" in shape) + tail


def _integer(digits: str, tokens: Tokens, grouped: bool = False) -> str:
    """Fill the digit placeholders from the right, keeping text between them. The leftmost takes any extra digits."""
    tokens = tokens if _places(tokens) else [*tokens, "#"]
    shown, written, first = "", 0, next(i for i, token in enumerate(tokens) if token in DIGITS)
    for i, token in reversed(list(enumerate(tokens))):
        if token not in DIGITS:
            shown = _literal(token) + shown
            continue
        taken, digits = (digits, "") if i == first else (digits[-1:], digits[:-1])
        for digit in reversed(taken or "0" * (token == "0")):
            shown = digit + "," * (grouped and written > 0 and written % 3 == 0) + shown
            written += 1
    return shown


def _scientific(size: Decimal, tokens: Tokens, i: int) -> str:
    before, after = _at_point(tokens[:i])
    width = _places(before)

    def exponent_of(size: Decimal) -> int:
        power = size.adjusted() if size else 0
        return power // width * width if "#" in before else power - width + 1

    exponent = exponent_of(size)
    exponent = exponent_of(_rounded(size.scaleb(-exponent), _places(after)).scaleb(exponent))  # 9.999 becomes 10.00
    sign = "-" if exponent < 0 else "+" * (tokens[i][1] == "+")
    mantissa = _decimal(size.scaleb(-exponent), tokens[:i])
    return mantissa + tokens[i][0] + sign + _integer(str(abs(exponent)), tokens[i + 1 :])


def _fraction(size: Decimal, tokens: Tokens) -> str:
    shape = "".join(token if len(token) == 1 else " " for token in tokens)
    matched = re.search(r"([0#?][0#?,]* +)?[0#?]+/([1-9]\d*|[0#?]+)", shape)
    if not matched:
        return _decimal(size, tokens)
    if matched[2][0] in DIGITS:
        numerator, denominator = Fraction(size).limit_denominator(10 ** len(matched[2]) - 1).as_integer_ratio()
    else:
        numerator, denominator = int(_rounded(size * int(matched[2]), 0)), int(matched[2])
    shown = f"{numerator}/{denominator}"
    if matched[1]:
        whole, numerator = divmod(numerator, denominator)
        shown = f"{whole or ''} {numerator}/{denominator}".lstrip() if numerator else str(whole)
    return "".join([*map(_literal, tokens[: matched.start()]), shown, *map(_literal, tokens[matched.end() :])])


def _date_part(moment: datetime, kinds: Tokens, i: int) -> str | None:
    kind = kinds[i]
    if kind in ("am/pm", "a/p"):
        return kind.upper().split("/")[moment.hour >= 12]
    if re.fullmatch(r"\[(h+|m+|s+)\]", kind):
        return f"{(moment - EPOCH) // timedelta(seconds=SECONDS[kind[1]]):0{len(kind) - 2}}"
    match kind[0], len(kind):
        case "y", width:
            return str(moment.year) if width > 2 else f"{moment.year % 100:02}"
        case "m", width if width > 2:
            return calendar.month_name[moment.month][: {3: 3, 5: 1}.get(width)]
        case "d", width if width > 2:
            return calendar.day_name[moment.weekday()][: 3 if width == 3 else None]
        case "m", _:  # minutes after hours or before seconds, and otherwise the month
            units = ["".join(re.findall(r"^\[?([ymdhs])\1*\]?$", other)) for other in kinds]
            is_minute = "".join(units[:i]).endswith("h") or "".join(units[i + 1 :]).startswith("s")
            count = moment.minute if is_minute else moment.month
        case "d", _:
            count = moment.day
        case "h", _:
            count = (moment.hour % 12 or 12) if "am/pm" in kinds or "a/p" in kinds else moment.hour
        case "s", _:
            count = moment.second
        case _:
            return None
    return f"{count:0{min(len(kind), 2)}}"
