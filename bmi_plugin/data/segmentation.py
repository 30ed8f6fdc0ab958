"""Unicode normalization, and word segmentation for scripts that have no spaces or have combining marks."""

import unicodedata
from itertools import pairwise

import regex

_HAN_OR_KANA = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}]"
_SOUTHEAST_ASIAN = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_UNSPACED = f"[{_HAN_OR_KANA}{_SOUTHEAST_ASIAN}]"
_MIN_UNSPACED_FRACTION = 0.1  # a text with a smaller fraction only quotes a name

_UNSPACED_RUN = regex.compile(f"{_UNSPACED}+", regex.V1)
# Approximates a word: on Japanese dev queries, 3 characters score higher than 2. \X keeps a mark with its letter.
_SEGMENT = regex.compile(
    rf"(?:(?:(?={_HAN_OR_KANA})\X){{1,3}}|(?:(?={_SOUTHEAST_ASIAN})\X){{1,4}}|[^\s{_UNSPACED}]+) ?", regex.V1
)
_SCRIPT_RUN = regex.compile(rf"([\w&&{_UNSPACED}]+)|([\w--{_UNSPACED}]+)", regex.V1)
_WORD = regex.compile(r"\w+")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
# A change of script approximates a word boundary in Japanese, and hiragana mostly spell particles and inflections.
_JAPANESE_WORD = regex.compile(
    rf"\p{{Han}}+|[\p{{Katakana}}\N{{KATAKANA-HIRAGANA PROLONGED SOUND MARK}}]+|[\w--{_HAN_OR_KANA}]+", regex.V1
)
_WORD_WITH_MARK = regex.compile(r"\b\w*?\p{M}\w*")
# NFKC would join these to a word: the trade mark sign as "TM", and a spacing accent as a combining mark.
_WORD_SEPARATORS = regex.compile(r"[\p{Sk}\N{TRADE MARK SIGN}\N{SERVICE MARK}\N{NUMERO SIGN}]")


def normalize_text(text: str) -> str:
    """Return the case-folded NFKC form, in which lexical retrievers match documents and queries."""
    if text.isascii():
        return text.lower()
    separated = _WORD_SEPARATORS.sub(" ", unicodedata.normalize("NFC", text))
    # Case folding decomposes some letters, and leaves the dot of the Turkish capital I as a combining mark.
    folded = unicodedata.normalize("NFKC", separated).casefold().replace("i\N{COMBINING DOT ABOVE}", "i")
    return unicodedata.normalize("NFKC", folded)


def _is_unspaced(text: str) -> bool:
    return not text.isascii() and sum(map(len, _UNSPACED_RUN.findall(text))) > _MIN_UNSPACED_FRACTION * len(text)


def split_words(text: str) -> tuple[list[str], str]:
    """Return the words of `text` (word-sized segments in an unspaced script) and the separator that rejoins them."""
    words = text.split()
    return (_SEGMENT.findall(" ".join(words)), "") if _is_unspaced(text) else (words, " ")


def extract_extra_terms(text: str) -> list[str]:
    """Return the terms that a word tokenizer misses: character bigrams and unigrams, and words with combining marks."""
    if text.isascii():
        return []
    if not _is_unspaced(text):
        return _WORD_WITH_MARK.findall(text.lower())
    runs = _SCRIPT_RUN.findall(unicodedata.normalize("NFKC", text).lower())
    terms = [term for unspaced, word in runs for term in ([word] if word else map("".join, pairwise(unspaced)))]
    return [*terms, *"".join(unspaced for unspaced, _ in runs)]  # unigrams last, because a long query is truncated


def extract_terms(text: str) -> list[str]:
    """Return the normalized words of `text`, or character n-grams if its script marks no word boundaries."""
    text = normalize_text(text)
    if not _is_unspaced(text):
        return _WORD.findall(text)
    return _JAPANESE_WORD.findall(text) if _KANA.search(text) else extract_extra_terms(text)
