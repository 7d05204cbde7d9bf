"""The compiled operations that vLLM's CPU runner calls, in torch.

They cover causal attention and one new token a step. A step's tokens lie end to end: those of its
n-th request are [edges[n], edges[n + 1]), and that request's state is in row states[n].
"""

import torch


def _per_token(edges, count):
    """For each token of the step, its request's number, and its place in that request's share."""
    edges = edges[: count + 1].long()
    request = torch.repeat_interleave(edges.diff())
    return request, torch.arange(len(request)) - edges[request]


def _sequence_indices(states, edges, num_computed):
    """For each token of the step, its request's row, and its index in the whole sequence."""
    request, place = _per_token(edges, len(states))
    row = states.long()[request]
    return row, num_computed[row] + place


def gather_block_table_cpu(tables, output, states, _num_blocks, num_padded):
    output[:num_padded].zero_()
    output[: len(states)].copy_(tables[states.long()])


def compute_slot_mapping_cpu(tables, output, states, edges, positions, size, is_enabled, no_slot):
    output.fill_(no_slot)
    if is_enabled:
        row = states.long()[_per_token(edges, len(states))[0]]
        index = positions[: len(row)]
        output[: len(row)] = size * tables[row, index // size].long() + index % size


def prepare_prefill_inputs_cpu(input_ids, _lookahead, states, edges, ids, lengths, num_computed):
    row, index = _sequence_indices(states, edges, num_computed)
    is_prefill = index < lengths[row]
    input_ids[: len(row)][is_prefill] = ids[row, index][is_prefill].to(input_ids.dtype)


def prepare_pos_seq_lens_cpu(states, edges, num_computed, positions, seq_lens):
    _, index = _sequence_indices(states, edges, num_computed)
    positions[: len(index)] = index
    seq_lens.zero_()
    seq_lens[: len(states)] = num_computed[states.long()] + edges[: len(states) + 1].diff()


def prepare_mrope_positions_cpu(output, given, deltas, states, edges, lengths, num_computed):
    row, index = _sequence_indices(states, edges, num_computed)
    by_axis = given.view(-1, len(output), given.shape[1])[row, :, index].T
    output[:, : len(row)] = by_axis.where(index < lengths[row], index + deltas[row])


def combine_sampled_and_draft_tokens_cpu(
    input_ids, states, last_ids, edges, seq_lens, lengths, _drafts, _sums, num_logits, num_new
):
    if (num_logits, num_new) != (len(states), 1):
        raise NotImplementedError("speculative decoding")
    row, ends = states.long(), edges[1 : len(states) + 1].long() - 1
    is_decode = seq_lens[: len(row)] > lengths[row]
    input_ids[ends[is_decode]] = last_ids.view(-1)[row[is_decode]].to(input_ids.dtype)
    return ends


def post_update_cpu(
    states, num_computed, last_ids, counts, sampled, num_sampled, _num_rejected, edges, ids, totals
):
    row = states.long()
    num_computed[row] += edges[: len(row) + 1].diff()
    has_token = num_sampled[: len(row)] > 0
    row, token = row[has_token], sampled[has_token, 0]
    last_ids.view(-1)[row] = token.to(last_ids.dtype)
    ids[row, totals[row].long()] = token.to(ids.dtype)
    totals[row] += 1
    if counts is not None:
        counts[row, token] += 1


def get_prompt_logprobs_token_ids_cpu(_num_tokens, edges, states, num_computed, ids):
    row, index = _sequence_indices(states, edges, num_computed)
    return ids[row, index + 1].long()


def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, divide, *_):
    tokens = logits.argmax(-1)
    for number, row in enumerate(states.tolist()):
        if temperature := float(temperatures[row]):
            generator = torch.Generator().manual_seed(
                hash((int(seeds[row]), int(positions[number])))
            )
            weights = (logits[number].float() / (temperature if divide else 1)).softmax(-1)
            tokens[number] = torch.multinomial(weights, 1, generator=generator)
    return tokens


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_):
    """A cache is [blocks, heads, block size, head size]."""
    is_kept, size = slots >= 0, key_cache.shape[2]
    block, place = slots[is_kept] // size, slots[is_kept] % size
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache.transpose(1, 2)[block, place] = new[: len(slots)][is_kept]


def cpu_attention_with_kv_cache(
    queries,
    key_cache,
    value_cache,
    output,
    edges,
    seq_lens,
    scale,
    is_causal,
    *rest,
    both_ways=None,
):
    """`both_ways` has the first and last index of each range, by a request's number."""
    slopes, window, tables, softcap, _, sinks, *_ = rest
    if not is_causal or slopes is not None or sinks is not None or softcap:
        raise NotImplementedError("attention that is not plain and causal")
    for number, table in enumerate(tables[: len(edges) - 1].long()):
        own, length = slice(int(edges[number]), int(edges[number + 1])), int(seq_lens[number])
        query = queries[own].float()
        blocks = table[: -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks]
            .transpose(1, 2)
            .flatten(0, 1)[:length]
            .repeat_interleave(query.shape[1] // cache.shape[1], dim=1)
            .float()
            for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhd,khd->hqk", query, keys)
        seen, seeing = torch.arange(length), torch.arange(length - len(query), length)[:, None]
        sees = (seen <= seeing) & (seeing - seen < (length if window == -1 else window))
        for first, last in (both_ways or {}).get(number, ()):
            sees |= (first <= seeing) & (seeing <= last) & (first <= seen) & (seen <= last)
        weights = scores.masked_fill(~sees, -torch.inf).softmax(-1)
        output[own] = torch.einsum("hqk,khd->qhd", weights, values).reshape(output[own].shape)


def mla_decode_kvcache(output, queries, cache, scale, tables, seq_lens):
    """A cache is [blocks, block size, latent size + rotary size]."""
    for number, length in enumerate(seq_lens.tolist()):
        keys = cache[tables[number].long()].flatten(0, 1)[:length]
        output[number] = (scale * queries[number] @ keys.T).softmax(-1) @ keys[
            :, : output.shape[-1]
        ]


def cpu_fused_moe(output, hidden, gate_up, down, bias_in, bias_out, weights, experts, *options):
    is_weighted_already, activation, _ = options
    if bias_in is not None or bias_out is not None or activation != "silu":
        raise NotImplementedError("experts with a bias, or another activation")
    gate, up = torch.einsum("th,teih->tei", hidden, gate_up[experts.long()]).chunk(2, dim=-1)
    inner = torch.nn.functional.silu(gate) * up * (1 if is_weighted_already else weights[..., None])
    output.copy_(torch.einsum("tei,tehi->th", inner, down[experts.long()]))


OPS = {name: op for name, op in globals().items() if name.endswith("_cpu") or name[:4] == "cpu_"}
OPS["mla_decode_kvcache"] = mla_decode_kvcache
OPS["init_cpu_memory_env"] = lambda nodes: None
OPS["get_scheduler_metadata"] = lambda *_: torch.empty(0)
OPS["greedy_argmax"] = lambda logits: logits.argmax(-1)
OPS["prepack_moe_weight"] = lambda weight, output, _: output.copy_(weight)
OPS["gelu_quick"] = None  # Qwen2-VL looks it up, but calls the torch version
