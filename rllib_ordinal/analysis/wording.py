"""Settings as they stand in the names of runs."""

import re
from decimal import Decimal

_DRAWN = re.compile(r"(?<![\w.])\d+\.\d{7,}(?:e[-+]\d+)?(?![\w.])")


def rounded(text: str, digits: int = 3) -> str:
    """Shortens the long numbers that a search draws. Those that people write stay as they are."""

    def short(match: re.Match[str]) -> str:
        value = float(match[0])
        if 0.99 < value < 1:  # a discount: what matters is its distance from 1
            return str(1 - Decimal(f"{1 - value:.{digits - 1}g}"))
        return f"{float(f'{value:.{digits}g}'):.15g}"

    return _DRAWN.sub(short, text)
