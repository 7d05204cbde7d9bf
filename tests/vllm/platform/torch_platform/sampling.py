"""The compiled operation behind `logit_bias` and `min_tokens`, as vLLM's GPU kernel has it."""

import torch


def apply_logit_bias_cpu(logits, states, positions, num_allowed, _allowed, *rest):
    num_biased, biased, biases, min_lengths, num_stops, may_restore, stops, _ = rest
    for scores, row, position in zip(logits, states.tolist(), positions, strict=True):
        if num_allowed[row]:
            raise NotImplementedError("allowed_token_ids")
        scores[biased[row, : num_biased[row]].long()] += biases[row, : num_biased[row]]
        if position + 1 < min_lengths[row]:
            barred = scores.index_fill(0, stops[row, : num_stops[row]].long(), -torch.inf)
            if not may_restore[row] or barred.max() > -torch.inf:
                scores.copy_(barred)
