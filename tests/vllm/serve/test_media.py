"""The ways to give media: frames, uuids, options and URLs, sent once and shared."""

import pytest

from tests.support.chats import ask, image, video
from tests.support.fronts import as_response, uuids_alone, with_data_urls
from tests.support.misleading import with_mispredicted_videos


async def test_a_list_of_frames_is_a_video(front, oracle, files):
    await front.check_list_of_frames(files, oracle)


async def test_the_turns_of_a_chat_upload_its_video_once(front, encoders, oracle, files):
    await front.check_media_is_sent_once(files, oracle, encoders)


@pytest.mark.parametrize("modality", ["image", "video"])
async def test_a_uuid_stands_for_media_in_every_form_that_vllm_takes(
    front, oracle, files, modality
):
    part = image(files.picture(152)) if modality == "image" else video(files.clip(152))
    kind, embeds = f"{modality}_url", f"{modality}_embeds"
    others = [{kind: None}, {"type": embeds, embeds: None}]
    if modality == "image":
        others += [{"image_pil": None}, {"type": "image_pil", "image_pil": None}]
    alone = [*uuids_alone(modality, "7"), *(each | {"uuid": "7"} for each in others)]
    await front.check_uuid(part | {"uuid": "7"}, [*alone, alone[0] | {"uuid": 7}], oracle)


async def test_a_response_takes_a_uuid_too(front, oracle, question, picture):
    for url in (picture, None):
        [message] = as_response(url)
        message["content"][0]["uuid"] = "in a response"
        answer = await front.client.responses.create(
            model=front.model, input=[message], max_output_tokens=4, temperature=0
        )
        assert answer.output_text == oracle.answer(question).text


async def test_a_conversation_names_its_earlier_pictures(front, oracle, files):
    await front.check_uuids_in_a_conversation(files, oracle)


async def test_two_encoders_share_a_request(front, encoders, oracle, files):
    await front.check_items_are_shared(files, oracle, encoders)
    await front.check_a_video_is_shared(files, oracle, encoders)


async def test_a_part_has_options_of_its_own(front, oracle, files):
    clip = video(files.clip())
    like = ask(clip, mm_processor_kwargs={"fps": 4})
    assert await front.differences(ask(clip | {"fps": 4}), oracle, like) == []


async def test_max_pixels_also_bounds_a_video_as_in_vllm(front, oracle, files):
    size = {"size": {"shortest_edge": 1024, "longest_edge": 8192}}
    for media in ([video(files.clip())], [video(files.clip()), image(files.picture(0, 192, 96))]):
        expected = oracle.inputs(ask(*media, mm_processor_kwargs=size))["input_ids"][0].tolist()
        request = ask(*media, mm_processor_kwargs={"max_pixels": 8192}, return_token_ids=True)
        assert (await front.create(request)).prompt_token_ids == expected
        assert len(expected) < oracle.inputs(ask(*media))["input_ids"].shape[1]


async def test_only_the_encoder_downloads(front, encoders, host, oracle, files, question):
    remote = ask(image(f"http://{host.address}/{files.picture().name}"), "What is this?")
    answer = await front.create(remote, temperature=0)
    assert answer.choices[0].message.content == oracle.answer(question).text
    [agent] = host.agents
    assert "vllm" not in agent.lower()


async def test_videos_that_contradict_their_headers_are_answered_and_counted(front, oracle, files):
    assert await front.differences(*with_mispredicted_videos(files, oracle, 60, 61)) == []
    request, sound = with_mispredicted_videos(files, oracle, 62)
    counted = await front.post("/tokenize", with_data_urls(request))
    assert counted["tokens"] == sound.answer(request).prompt
