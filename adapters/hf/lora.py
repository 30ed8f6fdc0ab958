"""Low-rank adaptation through peft, which is an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager

import peft
from transformers.pytorch_utils import Conv1D

from bmi_plugin.adapters.hf.language_model import LanguageModel


@contextmanager
def attach_lora(language_model: LanguageModel, rank: int) -> Iterator[None]:
    """Inside the block, adapters of `rank` are trainable instead of the layers. After it, they are merged into them."""
    model = language_model.model
    embeddings = language_model.token_embeddings, language_model.output_embeddings
    tuned_embeddings = [table for table in embeddings if table.requires_grad]
    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())  # as in GPT-2
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed)
    adapted_model = peft.get_peft_model(model, config)  # it modifies `model` in place
    for table in tuned_embeddings:
        table.requires_grad_(True)
    try:
        yield
    finally:
        adapted_model.merge_and_unload()
        language_model.eval()  # discards the packed copies of the previous weights
