"""vLLM's CPU attention, which also takes the ranges that its GPU back ends attend both ways."""

from functools import partial
from unittest.mock import patch

import torch
from vllm.v1.attention.backends import cpu_attn

from torch_platform.ops import cpu_attention_with_kv_cache


class Builder(cpu_attn.CPUAttentionMetadataBuilder):
    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        # Gemma 4 clears it by this name, for its layers that stay causal.
        metadata.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges
        return metadata


class Attention(cpu_attn.CPUAttentionBackendImpl):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, *rest, **options):
        ranges = attn_metadata and attn_metadata.mm_prefix_range
        kernel = partial(cpu_attention_with_kv_cache, both_ways=ranges)
        with patch.dict(vars(torch.ops._C), cpu_attention_with_kv_cache=kernel):
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, *rest, **options
            )


class Backend(cpu_attn.CPUAttentionBackend):
    @classmethod
    def supports_mm_prefix(cls):
        return True

    @staticmethod
    def get_builder_cls():
        return Builder

    @staticmethod
    def get_impl_cls():
        return Attention
