"""The `hf` retriever: any pretrained encoder-decoder or decoder-only model of transformers, on any docids."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
