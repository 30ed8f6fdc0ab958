"""The strategies title and terms."""

import math
import random
from collections import Counter

import pytest

from bmi_plugin import BmiError, Corpus, Document, Sample
from bmi_plugin.sources.extracted import Passages, Real
from bmi_plugin.testing import check_strategy
from support import WORDS, build_strategy


def test_title_falls_back_to_leading_words_and_is_truncated():
    documents = [
        Document("a", "text", "Tide\ttables\n<b>"),
        Document("b", "\n one two three four"),
        Document("c", ""),
        Document("d", "東大寺の仏像は奈良にあります"),
        Document("e", "", "long " * 100_000),
    ]
    expected = ["Tide tables <b>", "one two three", "", "東大寺の仏像は奈良", "long long long"]
    assert build_strategy("title(words=3)").assign(Corpus(documents), 0) == expected


def test_title_reads_a_declared_column():
    documents, strategy = [Document("a", "x", "A"), Document("b", "y", "B")], build_strategy("title(column=url)")
    assert strategy.assign(Corpus(documents, columns={"url": {"a": "a.org/1"}}), 0) == ["a.org/1", "B y"]
    with pytest.raises(BmiError, match="document_columns"):
        strategy.assign(Corpus(documents), 0)
    check_strategy(strategy)


@pytest.mark.parametrize(("document_weight", "query_weight"), [(1, 1), (1, 0), (0, 1), (0.5, 2)])
def test_terms_match_a_direct_computation(document_weight, query_weight):
    rng = random.Random(0)
    texts = [rng.choices(WORDS[:40], k=rng.randint(0, 20)) for _ in range(30)]
    queries = [Sample(" ".join(rng.choices(WORDS[20:60], k=4)), rng.randrange(20)) for _ in range(50)]
    frequencies = []
    for row, words in enumerate(texts):
        query_words = [word for text, query_row in queries if query_row == row for word in text.split()]
        frequency = Counter()
        for source_words, weight in ((words, document_weight or not query_words), (query_words, query_weight)):
            for word in source_words:
                frequency[word] += weight
        frequencies.append(+frequency)
    document_counts = Counter(word for frequency in frequencies for word in frequency)

    def compute_weight(word, frequency):
        idf = math.log(1 + (len(texts) - document_counts[word] + 0.5) / (document_counts[word] + 0.5))
        return math.sqrt(idf) * frequency[word] / (frequency[word] + 5)

    expected = [sorted(f, key=lambda word, f=f: (-compute_weight(word, f), word))[:6] for f in frequencies]
    documents = [Document(f"d{row}", " ".join(words)) for row, words in enumerate(texts)]
    strategy = build_strategy(f"terms(count=6,document_weight={document_weight},query_weight={query_weight})")
    assert strategy.assign(Corpus(documents, queries, [Real(), Passages()]), 0) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What are the Tides, and the tides' causes?", {"tides", "causes"}),
        ("琵琶湖のタナゴは1941年に消滅した", {"琵琶湖", "タナゴ", "1941", "年", "消滅"}),
        ("北京市", {"北京", "京市", "北", "京", "市"}),
        ("हिन्दी भाषा", {"हिन्दी", "भाषा"}),
        (f"the {'x' * 100}", set()),
    ],
)
def test_terms_are_lowercase_surface_words_without_stop_words(text, expected):
    assert set(build_strategy("terms").assign(Corpus([Document("a", text)]), 0)[0]) == expected


def test_terms_require_a_positive_weight():
    with pytest.raises(BmiError, match="must be positive"):
        build_strategy("terms(document_weight=0,query_weight=0)")
