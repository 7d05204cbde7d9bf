"""What the engine's worker does with a request, on transformers' own layers.

A token's state here is its input and its position, and every step runs the whole sequence again.
Reusing a cached token's state therefore gives what reusing its keys and values would.
"""

import torch

from tests.trtllm.stand_in.processor import PIXELS
from tests.trtllm.stand_in.values import require


def encode(model, data):
    require(len(data.keys() & PIXELS.keys()) == 1, "only one modality is supported per request")
    [modality] = data.keys() & PIXELS.keys()
    pixels, grids = data[modality][PIXELS[modality]], data[modality][f"{modality}_grid_thw"]
    output = model.model.visual(pixels, grid_thw=grids)
    return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


def prompt_states(model, ids, data):
    """Per token, `[main | deepstack levels]` and three positions."""
    levels = len(getattr(model.config.vision_config, "deepstack_visual_indexes", ()))
    text = model.get_input_embeddings()(torch.tensor(ids))
    inputs = torch.cat([text, *[torch.zeros_like(text)] * levels], dim=1)
    if rows := data.get("multimodal_embedding"):
        require("multimodal_embed_mask_cumsum" in data, "the request has no cumsum")
        lengths = data["multimodal_embedding_lengths"]
        require(lengths == [len(each) for each in rows], "embedding lengths differ")
        is_pad = data["multimodal_embed_mask_cumsum"].diff(prepend=torch.zeros(1)).bool()
        inputs[is_pad] = torch.cat(rows)
    positions = torch.arange(len(ids)).expand(3, -1)  # silently, if there are no others
    if "mrope_config" in data:
        sent = data["mrope_config"]["mrope_position_ids"]
        require(sent.shape[:2] == (3, 1) and not sent.is_floating_point(), "positions' form")
        positions = sent[:, 0, : len(ids)].clone()  # whatever their length
    return list(zip(inputs, positions.T, strict=True))


def delta_of(data):
    if "mrope_config" not in data:
        return None
    delta = data["mrope_config"]["mrope_position_deltas"]
    require((delta.shape, delta.dtype) == ((1, 1), torch.int32), "the delta's form")
    return int(delta)


def reuse(cache, states, ids, spans, salt, block_tokens):
    """A token is known by the salt, the ids so far, and its item's hash. Not by its position.

    Cached states take the place of those in `states`, in whole blocks. The rest join the cache.
    """
    owners = {}
    for words, runs in (
        zip(spans.multimodal_hashes, spans.runs_by_item(), strict=True) if spans else ()
    ):
        indices = (index for start, length in runs for index in range(start, start + length))
        owners |= {index: (*words, row) for row, index in enumerate(indices)}
    node, found = cache.setdefault(salt, {}), []
    for index, token in enumerate(ids[:-1]):
        key = (token, owners.get(index))
        if key in node:
            found.append(node[key][0])
        _, node = node.setdefault(key, (states[index], {}))
    num_cached = len(found) // block_tokens * block_tokens
    states[:num_cached] = found[:num_cached]
    return num_cached


def next_logits(model, states):
    inputs, positions = map(torch.stack, zip(*states, strict=True))
    main, *levels = inputs.split(model.config.text_config.hidden_size, dim=1)
    everywhere = torch.ones(1, len(states), dtype=torch.bool)
    deepstack = {"visual_pos_masks": everywhere, "deepstack_visual_embeds": levels}
    hidden = model.model.language_model(
        inputs_embeds=main[None],
        position_ids=positions.T[:, None],
        use_cache=False,
        **deepstack if levels else {},
    ).last_hidden_state
    return model.lm_head(hidden[0, -1]).float()


def state_of(model, token, position):
    [(inputs, _)] = prompt_states(model, [token], {})
    return inputs, torch.full((3,), position)
