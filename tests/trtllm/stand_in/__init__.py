"""A strict stand-in for TensorRT-LLM, which cannot be installed without a GPU.

Its signatures, refusals, handles and KV look-up follow the engine's source; its arithmetic is
transformers'. It is on no import path, so it shadows a real package only while it is installed.
"""

import sys
from contextlib import contextmanager
from types import ModuleType

from tests.trtllm.stand_in import engines, values


def modules(flavour):
    kinds = values.FLAVOURS[flavour]
    llm = type("LLM", (engines.LLM,), {"kinds": kinds})
    encoder = type("MultimodalEncoder", (engines.MultimodalEncoder,), {"kinds": kinds})
    contents = {
        "": {
            "__version__": kinds.version,
            "LLM": llm,
            "MultimodalEncoder": encoder,
            "SamplingParams": values.SamplingParams,
            "DisaggregatedParams": kinds.DisaggregatedParams,
        },
        "._torch": {},
        "._torch.shared_tensor": {"SharedTensorContainer": kinds.SharedTensorContainer},
        ".executor": {},
        ".executor.base_worker": {"BaseWorker": engines.BaseWorker},
        ".inputs": {},
        ".inputs.multimodal": {
            "MultimodalInput": kinds.MultimodalInput,
            "MultimodalParams": values.MultimodalParams,
        },
        ".inputs.multimodal_data": {"VideoData": values.VideoData},
        ".inputs.registry": {"maybe_compute_mm_embed_cumsum": values.maybe_compute_mm_embed_cumsum},
        ".sampling_params": {"GuidedDecodingParams": values.GuidedDecodingParams},
        ".llmapi": {},
        ".llmapi.llm": {"PreprocessedInputs": values.PreprocessedInputs},
    }
    made = {}
    for suffix, names in contents.items():
        module = made[f"tensorrt_llm{suffix}"] = ModuleType(f"tensorrt_llm{suffix}")
        vars(module).update(names)
        parent, _, child = module.__name__.rpartition(".")
        if parent:
            setattr(made[parent], child, module)
    return made


@contextmanager
def installed(flavour):
    made = modules(flavour)
    hidden = {name: sys.modules[name] for name in made if name in sys.modules}
    sys.modules.update(made)
    try:
        yield made["tensorrt_llm"]
    finally:
        for name in made:
            del sys.modules[name]
        sys.modules.update(hidden)
