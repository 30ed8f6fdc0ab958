"""Look-ahead decoding, as in PAG: beam search with the lexical scores of the hybrid retriever."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
