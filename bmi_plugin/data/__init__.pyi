from .segmentation import split_words as split_words
from .text_docids import encode_text_docids as encode_text_docids
from .text_docids import parse_text_docids as parse_text_docids
