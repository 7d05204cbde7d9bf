"""A greedy answer under the options of `mmhandoff.v1.Sampling`, worked out from their definitions.

The logits are transformers'. It shares no code with mmhandoff or with an engine.
"""

from dataclasses import dataclass

import torch


@dataclass
class Greedy:
    token_ids: list
    finish_reason: str
    raw: torch.Tensor  # [tokens, vocabulary] log-probs
    adjusted: torch.Tensor  # the same, after every option

    def chosen(self, logprobs):
        return [float(at[token]) for at, token in zip(logprobs, self.token_ids, strict=True)]


def greedy_answer(oracle, request, end_ids, barred=None, prompt_repeats=True):
    """`barred` is what `min_tokens` rules out, if not every token that could end the answer.

    Without `prompt_repeats`, `repetition_penalty` counts only the answer's tokens.
    """
    inputs = oracle.inputs(request)
    prompt, stops = inputs["input_ids"][0].tolist(), request.get("stop_token_ids", [])
    min_tokens, raw, adjusted = request.get("min_tokens", 0), [], []

    def adjust(ids, logits):
        answer, scores = ids[0, len(prompt) :].tolist(), logits[0].clone()
        for token, bias in request.get("logit_bias", {}).items():
            scores[token] += bias
        for token in {*answer, *(prompt if prompt_repeats else ())}:
            scores[token] *= request.get("repetition_penalty", 1) ** -scores[token].sign()
        for token in set(answer):
            scores[token] -= request.get("frequency_penalty", 0) * answer.count(token)
            scores[token] -= request.get("presence_penalty", 0)
        if len(answer) < min_tokens:
            scores[[*end_ids, *stops] if barred is None else barred] = -torch.inf
        raw.append(logits[0].log_softmax(0))
        adjusted.append(scores.log_softmax(0))
        return scores[None]

    endless = {"logits_processor": [adjust], "eos_token_id": 1 << 30, "pad_token_id": 0}
    tokens = oracle.generate({**inputs, **endless}, {"max_tokens": request["max_tokens"]}).token_ids
    ending = {*stops, *(() if request.get("ignore_eos") else end_ids)}
    ends = [at for at, token in enumerate(tokens, 1) if token in ending and at > min_tokens]
    count, reason = (ends[0], "stop") if ends else (len(tokens), "length")
    return Greedy(tokens[:count], reason, torch.stack(raw[:count]), torch.stack(adjusted[:count]))
