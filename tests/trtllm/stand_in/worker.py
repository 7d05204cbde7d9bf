"""What the engine's worker does with a request, on transformers' own layers.

A token's state here is its input and its position, and every step runs the whole sequence again.
Reusing a cached token's state therefore gives what reusing its keys and values would.
"""

import torch

from tests.trtllm.stand_in import zoo
from tests.trtllm.stand_in.processor import PIXELS
from tests.trtllm.stand_in.values import require


def encode(model, data):
    require(len(data.keys() & PIXELS.keys()) == 1, "only one modality is supported per request")
    [modality] = data.keys() & PIXELS.keys()
    pixels, grids = data[modality][PIXELS[modality]], data[modality][f"{modality}_grid_thw"]
    output = model.model.visual(pixels, grid_thw=grids)
    return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


def fuse_rows(states, data, takes_row, start, stop):
    """One chunk. The request's running count picks its rows, and the model's ids their places."""
    rows = torch.empty(0)
    if every := data.get("multimodal_embedding"):
        require("multimodal_embed_mask_cumsum" in data, "the request has no cumsum")
        lengths = data["multimodal_embedding_lengths"]
        require(lengths == [len(each) for each in every], "embedding lengths differ")
        before = [0, *data["multimodal_embed_mask_cumsum"].tolist()]
        rows = torch.cat(every)[before[start] : before[stop]]
    places = [index for index in range(start, stop) if takes_row[index]]
    require(len(rows) == len(places), "the counts of multimodal tokens and of rows differ")
    for index, row in zip(places, rows, strict=True):
        states[index] = row, states[index][1]


def prompt_states(model, ids, data):
    """Per token, `[main | deepstack levels]` and three positions. No row is in place yet."""
    text = model.get_input_embeddings()(torch.tensor(ids))
    inputs = torch.nn.functional.pad(text, (0, zoo.row_width(model) - text.shape[1]))
    positions = torch.arange(len(ids)).expand(3, -1)  # silently, if there are no others
    if "mrope_config" in data:
        require(zoo.kind_of(model).has_mrope, "a model with plain positions was sent mRoPE")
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

    Cached states take the place of those in `states`, in whole blocks. Returns their number, and
    a function that adds the rest to the cache once they are made.
    """
    owners = {}
    for words, runs in (
        zip(spans.multimodal_hashes, spans.runs_by_item(), strict=True) if spans else ()
    ):
        indices = (index for start, length in runs for index in range(start, start + length))
        owners |= {index: (*words, row) for row, index in enumerate(indices)}
    keys = [(token, owners.get(index)) for index, token in enumerate(ids[:-1])]
    node, found = cache.setdefault(salt, {}), []
    for key in keys:
        if key not in node:
            break
        state, node = node[key]
        found.append(state)
    num_cached = len(found) // block_tokens * block_tokens
    states[:num_cached] = found[:num_cached]

    def store():
        node = cache[salt]
        for key, state in zip(keys, states, strict=False):
            _, node = node.setdefault(key, (state, {}))

    return num_cached, store


def next_logits(model, states):
    inputs, positions = map(torch.stack, zip(*states, strict=True))
    if not zoo.kind_of(model).has_mrope:
        return model(inputs_embeds=inputs[None], use_cache=False).logits[0, -1].float()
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
