"""vLLM's CPU platform, with the model runner that it keeps for machines without Triton."""

from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform

from torch_platform import recurrent
from torch_platform.ops import OPS
from torch_platform.sampling import apply_logit_bias_cpu

# On a CPU with these, vLLM gives some layers to compiled kernels that OPS does not have.
torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        vars(torch.ops._C).update(OPS | recurrent.OPS, apply_logit_bias_cpu=apply_logit_bias_cpu)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *rest, **options):
        """A test that wants attention both ways asks for the back end "CUSTOM"."""
        if selected_backend and selected_backend.name == "CUSTOM":
            return "torch_platform.both_ways.Backend"
        return super().get_attn_backend_cls(selected_backend, *rest, **options)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # On x86 it insists on Triton, which that runner never calls.
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        if vllm_config.model_config and vllm_config.model_config.is_hybrid:
            recurrent.allow_float32()
