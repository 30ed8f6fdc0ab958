"""The base classes of the generative rankers: batched beam search and the scoring of target codes."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from bmi_plugin import GenerativeRanker, Rankings
from bmi_plugin.adapters.decoding.beam_search import SearchResult, beam_search
from bmi_plugin.adapters.decoding.likelihood import compute_path_log_probs
from bmi_plugin.adapters.decoding.step import Scorer, Step
from bmi_plugin.adapters.decoding.trie import Trie
from bmi_plugin.adapters.serialization.encoder_model import EncoderModel
from bmi_plugin.modeling.encoder import TextEncoder
from bmi_plugin.modeling.tokenization import TokenBatch, batch_by_length

_MAX_CANDIDATES_PER_BATCH = 2**24
_GPU_BYTES_PER_CANDIDATE = 2**14  # for its gathered vectors

ScorerWrapper = Callable[[Scorer, Sequence[str]], Scorer]


class BeamRanker(EncoderModel):
    """A ranker that decodes docids with beam search, in batches of queries."""

    merges_codes = False
    """Whether `search` can return several codes of a document, whose probabilities are then summed."""

    @abstractmethod
    def create_scorer(self, tokens: TokenBatch, texts: Sequence[str] = ()) -> Scorer:
        """Encode a batch of queries and return their scorer. Only a model that matches terms needs `texts`."""

    def create_search_scorer(self, tokens: TokenBatch, texts: Sequence[str] = ()) -> Scorer:
        """Return the scorer that `rank` uses. Its scores may be lower than the log-probabilities of `create_scorer`."""
        return self.create_scorer(tokens, texts)

    @abstractmethod
    def search(self, scorer: Scorer, query_count: int, beam: int, depth: int) -> SearchResult:
        """Run beam search for the `query_count` queries of `scorer`."""

    @abstractmethod
    def _compute_max_batch_size(self, beam: int) -> int:
        """Return the maximum number of queries in one call of `search`."""

    @torch.inference_mode()
    def rank(self, queries: Sequence[str], beam: int, depth: int, wrap_scorer: ScorerWrapper | None = None) -> Rankings:
        """`wrap_scorer` receives the scorer and the texts of each batch, and returns the scorer to search with."""
        hits: list[list[tuple[int, float]]] = [[] for _ in queries]
        nodes_scored = 0
        with self.context.hardware.autocast():
            for batch, scorer in self._iterate_scorers(self.create_search_scorer, queries, beam, "Searching"):
                search_scorer = wrap_scorer(scorer, [queries[index] for index in batch]) if wrap_scorer else scorer
                result = self.search(search_scorer, len(batch), beam, depth)
                for index, query_hits in zip(batch, result.list_hits(depth, self.merges_codes), strict=True):
                    hits[index] = query_hits
                nodes_scored += int(result.nodes_scored)
        return Rankings(hits, nodes_scored)

    def _iterate_scorers(
        self,
        create_scorer: Callable[[TokenBatch, Sequence[str]], Scorer],
        queries: Sequence[str],
        beam: int,
        title: str,
    ) -> Iterator[tuple[list[int], Scorer]]:
        """Yield the indices and the scorer of each batch of queries. A batch holds queries of similar length."""
        if self.training:
            self.eval()
        token_ids, completed_count = self.encoder.tokenize(queries), 0
        self.context.truncations.add_records(token_ids.get_truncation("queries"))
        max_batch_size = self._compute_max_batch_size(beam)
        with self.context.progress.track_task(title, len(queries)) as update_progress:
            for batch in batch_by_length(token_ids.lengths, self.context.hardware.batch_tokens, max_batch_size):
                tokens = TokenBatch.pad(token_ids[batch], self.encoder.token_embeddings.device)
                yield batch.tolist(), create_scorer(tokens, [queries[index] for index in batch])
                completed_count += len(batch)
                update_progress(completed_count)


class TrieRanker(BeamRanker):
    """A ranker that decodes along `trie`. A subclass implements `create_scorer`."""

    length_penalty = 0.0

    def __init__(self, encoder: TextEncoder, trie: Trie) -> None:
        super().__init__(encoder)
        self.trie, self.merges_codes = trie, trie.max_codes_per_document > 1

    def search(self, scorer: Scorer, query_count: int, beam: int, depth: int) -> SearchResult:
        fixed_shapes = self.context.hardware.has_fixed_shapes
        return beam_search(scorer, self.trie, query_count, beam, depth, self.length_penalty, fixed_shapes)

    def _compute_max_batch_size(self, beam: int) -> int:
        hardware, trie = self.context.hardware, self.trie
        row_counts = [min(beam, nodes.stop - nodes.start) for nodes in map(trie.get_level_slice, range(trie.max_depth))]
        candidate_counts = [count * fanout for count, fanout in zip(row_counts, trie.fanouts, strict=True)]
        batch_size = min(hardware.batch_rows // max(row_counts), _MAX_CANDIDATES_PER_BATCH // max(candidate_counts))
        if hardware.device == "cpu":
            return batch_size
        return min(
            batch_size, hardware.memory_bytes // _GPU_BYTES_PER_CANDIDATE // max(candidate_counts[1:], default=1)
        )


class TrieModel(TrieRanker, GenerativeRanker):
    """A `TrieRanker` whose steps are the digits of the codes, so that it can report their probabilities."""

    @torch.inference_mode()
    def digit_log_probs(self, queries: Sequence[str], codes: Sequence[int]) -> list[list[float]]:
        hardware, leaves = self.context.hardware, self.trie.leaf[list(codes)][:, None]
        log_probs = torch.zeros(len(queries), self.trie.max_depth)
        with hardware.autocast():
            for batch, scorer in self._iterate_scorers(self.create_scorer, queries, 1, "Scoring the relevant codes"):
                child_scorer, targets = partial(_renormalize_over_children, scorer), leaves[batch]
                log_probs[batch] = compute_path_log_probs(
                    child_scorer, self.trie, targets, targets > 0, None, hardware.has_fixed_shapes
                )[:, 0].cpu()
        return log_probs.tolist()


def _renormalize_over_children(scorer: Scorer, step: Step) -> Tensor:
    """With `end_step`, `scorer` gives some probability to digits outside the trie, which search never selects."""
    return step.log_softmax(scorer(step))
