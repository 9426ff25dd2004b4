"""Numbers and tables as text. Importing this is quick, as it needs no other module of ours."""

import re
from decimal import ROUND_HALF_EVEN, Decimal

_DRAWN = re.compile(r"(?<![\w.])\d+\.\d{7,}(?:e[-+]\d+)?(?![\w.])")
_DIGITS = 5
Table = list[list[str]]
"""Its first row is the header."""


def rounded(text: str, digits: int = 3) -> str:
    """Shortens the long numbers that a search draws. Those that people write stay as they are."""

    def short(match: re.Match[str]) -> str:
        value = float(match[0])
        if 0.99 < value < 1:  # a discount: what matters is its distance from 1
            return str(1 - Decimal(f"{1 - value:.{digits - 1}g}"))
        return f"{float(f'{value:.{digits}g}'):.15g}"

    return _DRAWN.sub(short, text)


def amount(value: float | None, rounding: str = ROUND_HALF_EVEN) -> str:
    """To five digits, or to whole units where that is finer."""
    if value is None:
        return "?"
    exact = Decimal(f"{value + 0.0:.12g}")
    places = min(exact.adjusted() + 1 - _DIGITS, 0)
    short = exact.scaleb(-places).to_integral_value(rounding).scaleb(places).normalize()
    return f"{short:,f}" if -9 < short.adjusted() < 15 else f"{short:g}"


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def aligned(table: Table) -> list[str]:
    """As lines of text: the first column to the left, and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, rest, others)]) for name, *rest in table]
