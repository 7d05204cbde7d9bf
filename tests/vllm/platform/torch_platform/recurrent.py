"""The compiled operations of short convolutions and of the gated delta rule, a token at a time."""

import torch
from torch.nn import functional


def causal_conv1d_update_cpu_vec(inputs, states, weight, bias, activation, rows, edges, _no_row):
    """One new token for each row of `states`, which is [rows, channels, taps - 1]."""
    if edges is not None:
        raise NotImplementedError("speculative decoding")
    taps = torch.cat([states[rows.long()], inputs.reshape(*inputs.shape[:2], 1)], dim=-1)
    states[rows.long()] = taps[..., 1:]
    output = (taps * weight).sum(-1) + (0 if bias is None else bias)
    return (functional.silu(output) if activation else output).view(inputs.shape)


def fused_gdn_gating_cpu(log_rates, steps, gates, step_bias):
    """The log of each token's decay, and the share of its value that is written."""
    return (-log_rates.exp() * functional.softplus(steps + step_bias))[None], gates.sigmoid()[None]


def _delta_rule(queries, keys, values, decays, shares, states, rows, edges):
    """Each argument but the last three is [1, tokens, heads, ...]."""
    repeats, output = values.shape[2] // keys.shape[2], torch.empty_like(values)
    queries, keys = (
        (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(repeats, 2)
        for each in (queries, keys)
    )
    for number, row in enumerate(rows.tolist()):
        state = states[row]  # [heads, key size, value size]
        for token in range(edges[number], edges[number + 1]):
            key = keys[0, token, :, :, None]
            state *= decays[0, token, :, None, None].exp()
            error = (values[0, token] - (state * key).sum(1)) * shares[0, token, :, None]
            state += key * error[:, None]
            output[0, token] = (state * queries[0, token, :, :, None]).sum(1)
    return output * keys.shape[-1] ** -0.5


def chunk_gated_delta_rule_cpu(queries, keys, values, decays, shares, states, _, edges, *rest):
    _heads_first, _normalises, rows, _epsilon = rest
    return _delta_rule(queries, keys, values, decays, shares, states, rows, edges), states


def fused_sigmoid_gating_delta_rule_update_cpu(log_rates, step_bias, queries, keys, values, *rest):
    steps, gates, states, rows, edges, *_ = rest
    decays, shares = fused_gdn_gating_cpu(log_rates, steps, gates, step_bias)
    return _delta_rule(queries, keys, values, decays, shares, states, rows, edges).transpose(0, 1)


def allow_float32():
    """vLLM's entry to the delta rule demands the bfloat16 that its compiled operations need."""
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention as stock

    def core(projected, gates, steps, output, layer_name):
        context = stock.get_forward_context()
        layer = context.no_compile_layers[stock._resolve_layer_name(layer_name)]
        if context.attn_metadata is not None:
            metadata = context.attn_metadata[layer.prefix]
            stock._cpu_gdn_attention_nonspec(layer, metadata, projected, gates, steps, output)

    stock.register_cpu_gdn_attention_ops()
    vars(torch.ops.vllm)["cpu_gdn_attention_core"] = core


OPS = {name: op for name, op in globals().items() if name.endswith(("_cpu", "_cpu_vec"))}
