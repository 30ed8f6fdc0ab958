from .ranker import LookaheadRanker as LookaheadRanker
from .ranker import add_lookahead as add_lookahead
from .ranker import index_words as index_words
from .ranker import load_word_index as load_word_index
