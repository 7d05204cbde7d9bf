"""A "did you mean" mends a typo, and never offers a name with another meaning."""

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from mmhandoff.client.fields import known_fields
from mmhandoff.core import InvalidRequestError
from mmhandoff.core.spelling import did_you_mean

# The fields of vLLM 0.35's ChatCompletionRequest that neither OpenAI nor the SDK has.
VLLM = """
    thinking_token_budget include_reasoning use_beam_search watermarking length_penalty
    include_stop_str_in_output spaces_between_special_tokens truncate_prompt_tokens truncation_side
    prompt_logprobs logprob_token_ids allowed_token_ids bad_words echo add_special_tokens documents
    chat_template structured_outputs priority request_id session_id return_tokens_as_token_ids
    return_token_ids return_weight_versions routed_experts_prompt_start return_token_offsets
    return_prompt_text mm_payload return_mm_kwargs kv_transfer_params ec_transfer_params vllm_xargs
    repetition_detection stream_interval
"""
ELSEWHERE = "top_a top_n min_k typical_p best_of speed mode step score max_new_tokens stop_regex"


def refusal(field):
    try:
        known_fields({field: "auto"})
    except InvalidRequestError as error:
        return error.message
    return None


def test_no_real_field_of_another_server_is_taken_for_a_typo():
    others = [*VLLM.split(), *ELSEWHERE.split()]
    openais = [name for name in CompletionCreateParamsBase.__annotations__ if refusal(name)]
    assert {"functions", "prompt_cache_retention"} <= set(openais)
    for name in [*others, *openais]:
        assert refusal(name) == f"the field {name!r} is not supported"


@pytest.mark.parametrize(
    "names",
    [
        "min_tokens max_tokens max_completion_tokens",
        "top_p top_k min_p n",
        "logprobs top_logprobs prompt_logprobs logit_bias",
        "min_pixels max_pixels total_pixels max_pixel_bytes",
        "min_frames max_frames num_frames",
        "frequency_penalty presence_penalty repetition_penalty length_penalty",
        "tls-ca tls-cert tls-key tls-client-ca",
        "max-body-bytes max-held-bytes max-total-body-bytes",
        "--nixl --no-nixl",
    ],
)
def test_a_name_is_never_offered_for_its_neighbour(names):
    for name in names.split():
        for other in set(names.split()) - {name}:
            assert did_you_mean(name, [other]) == ""


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("max_token", "max_tokens"),
        ("max_tokesn", "max_tokens"),
        ("mx_tokens", "max_tokens"),
        ("maxTokens", "max_tokens"),
        ("max-tokens", "max_tokens"),
        ("log_probs", "logprobs"),
        ("topP", "top_p"),
        ("tpo_k", "top_k"),
        ("tempreture", "temperature"),
        ("presense_penalty", "presence_penalty"),
        ("message", "messages"),
        ("tool", "tools"),
        ("modl", "model"),
        ("sotp", "stop"),
        ("seeed", "seed"),
        ("Stream ", "stream"),
    ],
)
def test_a_typo_gets_the_name_that_was_meant(typed, meant):
    assert refusal(typed).endswith(f"; did you mean {meant!r}?")


def test_a_typo_that_is_as_near_to_two_names_gets_neither():
    assert did_you_mean("mix_tokens", ["max_tokens"])
    assert not did_you_mean("mix_tokens", ["max_tokens", "min_tokens"])
