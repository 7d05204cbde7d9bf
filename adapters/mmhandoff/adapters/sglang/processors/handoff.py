"""SGLang's own processor for each architecture, extended to pass a handoff through untouched."""

from __future__ import annotations

from typing import Any

from sglang.srt.managers.multimodal_processor import PROCESSOR_MAPPING

from mmhandoff.adapters.sglang.inputs import Order


class TakesHandoffs:
    async def process_mm_data_async(self, image_data: Any, *args: Any, **kwargs: Any) -> Any:
        if image_data and isinstance(image_data[0], Order):
            return await image_data[0].make()
        return await super().process_mm_data_async(*args, image_data=image_data, **kwargs)  # type: ignore[misc]


# SGLang has registered its own by now, and looks for classes among this module's names.
for _stock in set(PROCESSOR_MAPPING.values()):
    _name = f"Handoff{_stock.__name__}"
    _models = [model for model, kind in PROCESSOR_MAPPING.items() if kind is _stock]
    globals()[_name] = type(
        _name, (TakesHandoffs, _stock), {"models": _models, "__module__": __name__}
    )
