"""vLLM's CPU platform, with the model runner that it keeps for machines without Triton."""

from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform

from torch_platform.ops import OPS
from torch_platform.sampling import apply_logit_bias_cpu

# On a CPU with AMX, vLLM gives bfloat16 layers to compiled kernels that OPS does not have.
torch.cpu._is_amx_tile_supported = lambda: False


class TorchPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        vars(torch.ops._C).update(OPS, apply_logit_bias_cpu=apply_logit_bias_cpu)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # On x86 it insists on Triton, which that runner never calls.
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
