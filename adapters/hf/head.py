"""The parameters that `hf` adds to a pretrained model: the embeddings of the added tokens, and the copy bias."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from bmi_plugin.adapters.hf.language_model import LanguageModel
from bmi_plugin.adapters.hf.vocabulary import Vocabulary
from bmi_plugin.modeling.tokenization import TokenBatch

_SCALE_SAMPLE_SIZE = 1024


class DocidHead(nn.Module):
    """Its embeddings are stored relative to the scale of the pretrained ones, so that one rate suits every model.

    The added tokens with ids from `input_limit` on end their docids, and need no input embedding. `copy_weights` has
    the initial weight of each feature of the copy bias, and is empty if there is no such bias.
    """

    input_scale: Tensor
    output_scale: Tensor

    @torch.no_grad()
    def __init__(
        self, language_model: LanguageModel, vocabulary: Vocabulary, input_limit: int, copy_weights: Sequence[float]
    ) -> None:
        super().__init__()
        self._pretrained_size, self._added_ids = vocabulary.pretrained_size, vocabulary.added_ids
        outputs = language_model.output_embeddings
        sample_ids = torch.linspace(0, len(outputs) - 1, _SCALE_SAMPLE_SIZE, device=outputs.device).long()
        inputs = language_model.embed_tokens(sample_ids)
        self.register_buffer("input_scale", inputs.std().cpu())
        self.register_buffer("output_scale", outputs[sample_ids].std().cpu())
        input_count = max(input_limit, vocabulary.separator_id + 1) - self._pretrained_size
        self.inputs = nn.Parameter(torch.randn(input_count, inputs.shape[1]))
        self.outputs = nn.Parameter(torch.zeros(len(self._added_ids), outputs.shape[1]))
        # The tokens that occur in text start as a comma, whose logit is comparable with those of words.
        comma_id = (language_model.tokenizer("a,", add_special_tokens=False).input_ids or [0])[-1]
        start_id = getattr(language_model.model.config, "decoder_start_token_id", None)
        start_input, comma_input = language_model.embed_tokens(
            sample_ids.new_tensor([comma_id if start_id is None else start_id, comma_id])
        ).cpu()
        self.inputs[vocabulary.start_id - self._pretrained_size] = start_input / self.input_scale
        self.inputs[vocabulary.separator_id - self._pretrained_size] = comma_input / self.input_scale
        self.outputs[[isinstance(name, str) for name, _ in self._added_ids]] = (
            outputs[comma_id].cpu() / self.output_scale
        )
        self.copy_gate = nn.Linear(outputs.shape[1], len(copy_weights)) if copy_weights else None
        if self.copy_gate is not None:
            nn.init.zeros_(self.copy_gate.weight)
            self.copy_gate.bias.copy_(torch.tensor(copy_weights))

    def embed_inputs(self, language_model: LanguageModel, token_ids: Tensor) -> Tensor:
        """Return the input embeddings of `token_ids`. The result for a token that ends its docid is arbitrary."""
        added_indices = token_ids - self._pretrained_size
        added = functional.embedding(added_indices.clamp(0, len(self.inputs) - 1), self.inputs) * self.input_scale
        pretrained = language_model.embed_tokens(token_ids.clamp(max=self._pretrained_size - 1))
        return added.where(added_indices[..., None] >= 0, pretrained)

    def embed_outputs(self, language_model: LanguageModel, token_ids: Tensor, pretrained_count: int) -> Tensor:
        """Return the output embeddings of `token_ids` [tokens], of which the first `pretrained_count` are not added."""
        added = self.outputs.index_select(0, token_ids[pretrained_count:] - self._pretrained_size) * self.output_scale
        return torch.cat([language_model.output_embeddings.index_select(0, token_ids[:pretrained_count]), added])

    def compute_copy_weights(self, states: Tensor) -> Tensor:
        """Map `states` [rows, hidden size] to the weights of the copy bias's features: [rows, features]."""
        assert self.copy_gate is not None
        return self.copy_gate(functional.normalize(states.float())).float()

    @torch.no_grad()
    def transfer_weights(self, previous: "DocidHead") -> None:
        """Copy the copy bias, and the embeddings of the added tokens that `previous` also has."""
        tables = {"inputs": self.inputs, "outputs": self.outputs}
        self.load_state_dict(previous.state_dict() | tables)
        shared_tokens = [token for token in self._added_ids if token in previous._added_ids]
        pairs = torch.tensor([[self._added_ids[token], previous._added_ids[token]] for token in shared_tokens])
        rows, previous_rows = (pairs - self._pretrained_size).unbind(1)
        for table, previous_table in ((self.inputs, previous.inputs), (self.outputs, previous.outputs)):
            is_stored = (rows < len(table)) & (previous_rows < len(previous_table))
            table[rows[is_stored]] = previous_table[previous_rows[is_stored]]


def locate_query_tokens(queries: TokenBatch, token_ids: Tensor) -> Tensor:
    """Return the index of each query token in the sorted `token_ids`, or else their count: [queries, length]."""
    indices = torch.searchsorted(token_ids, queries.ids).clamp(max=len(token_ids) - 1)
    return indices.where(queries.mask & (token_ids[indices] == queries.ids), len(token_ids))
