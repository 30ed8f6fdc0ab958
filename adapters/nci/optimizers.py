"""Assigns each parameter of the NCI model to an optimizer and a learning rate."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from bmi_plugin.adapters.nci.config import Seq2SeqConfig
from bmi_plugin.adapters.nci.model import NciModel
from bmi_plugin.training.sparse_adam import create_table_optimizer, uses_sparse_gradients

_NODE_LEARNING_RATE = 1e-4
# For the decoder's final norm, which a warm start sets to zero. At `decoder_rate`, it would stay near zero.
_GATE_LEARNING_RATE = 3e-3


def create_optimizers(config: Seq2SeqConfig, model: NciModel) -> list[torch.optim.Optimizer]:
    """Return AdamW for the dense parameters, then an optimizer for each table with sparse gradients."""
    digit_rate = config.resolved_decoder_rate if config.digit_rate is None else config.digit_rate

    def get_learning_rate(name: str) -> float:
        if name == "decoder.norm.weight" and config.warm_start:
            return _GATE_LEARNING_RATE
        if name == "head.embedding.weight":
            return digit_rate
        return config.resolved_encoder_rate if name.startswith("encoder.") else config.resolved_decoder_rate

    table_rates: dict[Tensor, float] = {}
    if model.node_vectors is not None:
        table_rates |= dict.fromkeys(model.node_vectors.parameters(), _NODE_LEARNING_RATE)
    if model.head is not None and model.head.has_large_vocabulary:
        table_rates[model.head.embedding.weight] = digit_rate
    if config.tunes_embeddings and config.embedding_rate is not None:
        embeddings = model.encoder.token_embeddings
        table_rates[embeddings] = config.embedding_rate
        for module in model.encoder.modules():
            if isinstance(module, nn.Embedding) and module.weight is embeddings:
                module.sparse = uses_sparse_gradients(embeddings, model.context.hardware)
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)  # by learning rate and weight decay
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in table_rates:
            groups[get_learning_rate(name), config.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    parameter_groups = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
    return [
        torch.optim.AdamW(parameter_groups, fused=True),
        *(create_table_optimizer(table, rate, model.context) for table, rate in table_rates.items()),
    ]
