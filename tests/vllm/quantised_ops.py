"""vLLM's compiled CPU products for int4 and FP8 weights, in torch."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8


def _unpacked(packed):
    return (packed[..., None] >> 4 * torch.arange(8) & 15).flatten(-2)


def cpu_gemm_wna16(hidden, packed, output, scales, zeros, bias, *_):
    """`packed` is [outputs / 16, inputs * 2], and `scales` [groups, outputs]."""
    inputs = hidden.shape[1]
    values = _unpacked(packed.view(len(packed), inputs, 2)).transpose(0, 1).flatten(1)
    zeros = 8 if zeros is None else _unpacked(zeros)[:, None]
    weight = (values.unflatten(0, (len(scales), -1)) - zeros) * scales.float()[:, None]
    output.copy_(hidden.float() @ weight.flatten(0, 1) + (0 if bias is None else bias))


def _scaled(weight, scales, block):
    return weight.float() * scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)


def fp8_scaled_mm_cpu(hidden, weight, scales, block, bias, dtype, _is_packed):
    product = hidden.float() @ _scaled(weight, scales, block).T
    return (product if bias is None else product + bias).to(dtype)


def fused_experts_cpu(output, hidden, gate_up, down, weights, experts, _, *rest):
    gate_up_scales, down_scales, _, _, _, block, *_ = rest
    plain = _scaled(gate_up, gate_up_scales, block), _scaled(down, down_scales, block)
    options = False, "silu", None
    torch.ops._C.cpu_fused_moe(
        output, hidden.float(), *plain, None, None, weights, experts, *options
    )


@contextmanager
def installed():
    ops = {op.__name__: op for op in (cpu_gemm_wna16, fp8_scaled_mm_cpu, fused_experts_cpu)}
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(patch.dict(vars(torch.ops._C), ops, convert_weight_packed=torch.clone))
        # The compiled ones need AMX.
        enter(patch.object(CPUFp8BlockScaledMMKernel, "is_supported", return_value=(True, None)))
        enter(patch.object(CPUExpertsFp8, "_supports_current_device", return_value=True))
        yield
