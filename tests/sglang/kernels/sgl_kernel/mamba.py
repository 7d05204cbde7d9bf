"""Qwen3.5's recurrent layers, a token at a time. SGLang keeps their states, by slot."""

from itertools import pairwise

import torch
from torch.nn.functional import conv1d, silu, softplus


def causal_conv1d_fn_cpu(
    x, weight, bias, *, activation, conv_states, has_initial_state, cache_indices, **given
):
    """`x` is [channels, tokens], and a state is the last inputs of each channel."""
    assert activation == "silu"
    outputs, spans = [], pairwise(given["query_start_loc"].tolist())
    for (start, stop), slot, continues in zip(spans, cache_indices, has_initial_state, strict=True):
        state = conv_states[slot].to(x.dtype)
        whole = torch.cat([state if continues else torch.zeros_like(state), x[:, start:stop]], 1)
        conv_states[slot] = whole[:, stop - start :]
        outputs.append(silu(conv1d(whole, weight[:, None], bias, groups=len(weight))))
    return torch.cat(outputs, 1)


def causal_conv1d_update_cpu(x, states, weight, bias, activation, *, conv_state_indices):
    return causal_conv1d_fn_cpu(
        x.T,
        weight,
        bias,
        activation=activation,
        conv_states=states,
        has_initial_state=[True] * len(x),
        cache_indices=conv_state_indices,
        query_start_loc=torch.arange(len(x) + 1),
    ).T.contiguous()


def chunk_gated_delta_rule_cpu(
    *, q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **given
):
    """Inputs are [1, tokens, heads, ...], and a state is [heads, value size, key size]."""
    assert given == {"head_first": False, "use_qk_l2norm_in_kernel": True}

    def unit(each):
        each = each[0].float().repeat_interleave(v.shape[2] // each.shape[2], 1)
        return each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    queries, keys, output = unit(q) * q.shape[-1] ** -0.5, unit(k), torch.empty_like(v)
    for slot, span in zip(initial_state_indices, pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot].float()
        for at in range(*span):
            state = state * g[0, at, :, None, None].exp()
            error = v[0, at] - (state @ keys[at, :, :, None])[..., 0]
            state = state + (error * beta[0, at, :, None])[..., None] * keys[at, :, None]
            output[0, at] = (state @ queries[at, :, :, None])[..., 0]
        initial_state[slot] = state
    return output, None, None


def fused_gdn_gating_cpu(log_decay, a, b, bias):
    return (-log_decay.float().exp() * softplus(a.float() + bias))[None], b.sigmoid()[None]


def fused_sigmoid_gating_delta_rule_update_cpu(
    *, A_log, dt_bias, a, b, initial_state_source, softplus_beta, softplus_threshold, **given
):
    assert (softplus_beta, softplus_threshold) == (1, 20)
    g, beta = fused_gdn_gating_cpu(A_log, a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(
        g=g, beta=beta, initial_state=initial_state_source, head_first=False, **given
    )[0]


def fused_qkvzba_split_reshape_cat_contiguous_cpu(qkvz, ba, _, num_heads, __, head_size):
    qkv, z = qkvz.tensor_split([-num_heads * head_size], 1)
    return qkv.contiguous(), z.reshape(-1, num_heads, head_size), *ba.chunk(2, 1)


def fused_qk_gemma_rmsnorm_with_gate_cpu(q_gate, k, q_weight, k_weight, eps, head_size, _):
    def normed(each, weight):
        return torch.rms_norm(each.reshape(-1, head_size), [head_size], 1 + weight, eps)

    q, gate = q_gate.reshape(-1, 2, head_size).unbind(1)
    return normed(q, q_weight), normed(k, k_weight), gate.contiguous()


def fused_sigmoid_mul_cpu(x, gate):
    x *= gate.reshape(x.shape).sigmoid()
