from .language_model import LanguageModel as LanguageModel
from .lora import attach_lora as attach_lora
from .model import load_model as load_model
from .self_check import check_decoding as check_decoding
from .training import adapt_hf as adapt_hf
from .training import continue_hf as continue_hf
from .training import train_hf as train_hf
