"""A case-insensitive substring condition that behaves alike on SQLite and PostgreSQL.

SQL's `lower` converts only ASCII on SQLite, and on PostgreSQL in the C locale. The other letters of
a search text are therefore folded with `translate`, which the SQLite connection defines.
"""

import re
from collections import defaultdict
from functools import cache, lru_cache

# No character above the first two Unicode planes has a case.
_CASED_CODE_POINTS = range(0x80, 0x20000)


def _fold_character(character: str) -> str:
    """Return the simple case folding of `character`, which is always one character."""
    candidates = (character.casefold(), character.lower(), character)
    return next(candidate for candidate in candidates if len(candidate) == 1)


@cache
def _build_case_variants() -> dict[str, str]:
    """Map each folded character to the other non-ASCII characters that fold to it."""
    variants: dict[str, str] = defaultdict(str)
    for character in map(chr, _CASED_CODE_POINTS):
        if (
            character.casefold() != character
            and (folded := _fold_character(character)) != character
        ):
            variants[folded] += character
    return dict(variants)


def build_search_condition(column: str, text: str, first_number: int) -> tuple[str, list[str]]:
    """Return SQL that tests whether `column` contains `text`, and its arguments.

    Its placeholders are numbered from `first_number`.
    """
    folded_text = "".join(map(_fold_character, text))
    arguments = ["%" + re.sub("[!%_]", r"!\g<0>", folded_text) + "%"]
    if not text.isascii():
        variants = _build_case_variants()
        table = {variant: folded for folded in folded_text for variant in variants.get(folded, "")}
        arguments += ["".join(table), "".join(table.values())]
        column = f"translate({column}, ${first_number + 1}, ${first_number + 2})"
    return f"lower({column}) LIKE lower(${first_number}) ESCAPE '!'", arguments


_build_translation_table = lru_cache(maxsize=1)(str.maketrans)


def translate_text(text: str, sources: str, targets: str) -> str:
    """PostgreSQL's `translate`, for `sources` and `targets` of equal length."""
    return text.translate(_build_translation_table(sources, targets))
