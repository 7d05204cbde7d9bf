"""The engine's TorchSampler and guided decoder, for one request. They edit the logits in place."""

from collections import Counter

import numpy as np
import torch

from tests.trtllm.stand_in.values import require


class Sampler:
    def __init__(self, llm, request, ends):
        self._llm, self._prompt, self._options = llm, request.ids, request.sampling
        options = self._options
        self._generator = torch.Generator().manual_seed(options.seed or 0)
        self._first_end, *others = ends
        self.end_id, self.stop_words = self._first_end, [*others, *(options.stop_token_ids or ())]
        if options.ignore_eos:
            self.end_id, self.stop_words = -1, []
        self._matcher = None
        if options.guided_decoding and llm.args.guided_decoding_backend:  # silently, if not
            self._matcher = self._compile(options.guided_decoding.json)

    def draw(self, logits, answer):
        """The token and, if they were asked for, log-probs by id. The token's own comes first."""
        options = self._options
        if self._matcher:
            mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            logits[torch.from_numpy(mask == 0)] = -torch.inf
        if (bias := options.embedding_bias) is not None:
            require((bias.shape, bias.dtype) == (logits.shape, torch.float32), "the bias's form")
            logits += bias
        self._penalise(logits, [*self._prompt, *answer])
        if len(answer) < (options.min_tokens or 0):
            logits[self._first_end] = -torch.inf
        if logits.max() == -torch.inf:
            self._llm.is_dead = True
            raise RuntimeError("CUDA error: device-side assert triggered")
        token = self._choose(logits)
        if self._matcher:
            self._matcher.consume_token(token)
        if options.logprobs is None:
            return token, None
        logprobs = logits.log_softmax(0)  # what it calls raw: only the draw's options are left out
        ids = [token, *logprobs.topk(options.logprobs).indices.tolist()]
        return token, {id: float(logprobs[id]) for id in ids}

    def _compile(self, schema):
        from llguidance import LLMatcher, LLTokenizer

        tokenizer = self._llm.input_processor._processor.tokenizer.backend_tokenizer
        size = self._llm._model.config.text_config.vocab_size
        tokens = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=self._first_end)
        grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
        matcher = LLMatcher(tokens, grammar, log_level=0)
        require(not matcher.is_error(), f"Guided decoding error: {matcher.get_error()}")
        return matcher

    def _penalise(self, logits, history):
        options = self._options
        if (scale := options.repetition_penalty) is not None:
            seen = logits[list(set(history))]
            logits[list(set(history))] = torch.where(seen < 0, seen * scale, seen / scale)
        for token, count in Counter(history[options.prompt_ignore_length or 0 :]).items():
            logits[token] -= options.presence_penalty or 0
            logits[token] -= (options.frequency_penalty or 0) * count

    def _choose(self, logits):
        options = self._options
        if not options.temperature or options.top_k == 1:
            return int(logits.argmax())
        ranked, order = (logits / options.temperature).sort(descending=True)
        weights = ranked[: options.top_k or None].softmax(0)
        is_kept = weights.cumsum(0) - weights < (options.top_p or 1)
        is_kept &= weights >= (options.min_p or 0) * weights[0]
        kept = order[: len(weights)][is_kept]
        chances = torch.zeros_like(logits).scatter(0, kept, weights[: len(kept)])
        return int(torch.multinomial(chances[None], 1, generator=self._generator))
