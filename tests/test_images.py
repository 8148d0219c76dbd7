import pytest
import torch
import transformers
from PIL import Image

from autodeploy import LLM, KvCacheConfig, SamplingParams, UnsupportedModelError
from autodeploy.core.images import read_image
from tests.llava import TOKENS_PER_IMAGE, conversation, data_url, picture, save_llava
from tests.models import outcome, speculative

PARAMS = SamplingParams(max_tokens=20, logprobs=2)
CHATS = [
    conversation("What is ", picture(0), " about?"),
    conversation(picture(1), picture(2, (90, 33)), "Compare."),
    conversation("No picture."),
    conversation("What is ", picture(3), " about?"),
]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    return folder, save_llava(folder)


@pytest.fixture(scope="module")
def cold(llava):
    return LLM(llava[0], enable_prefix_caching=False)


@pytest.mark.parametrize("ends_in_an_image", [False, True])
def test_logits_equal_those_of_transformers(llava, ends_in_an_image):
    (folder, model), chat = llava, conversation("a", picture(1), "b", picture(2, (90, 33)))
    params, options = SamplingParams(max_tokens=8, logprobs=-1), {"add_generation_prompt": not ends_in_an_image}
    [result] = LLM(folder, dtype="float32", max_num_tokens=7).chat(chat, params, **options)
    processor, out = transformers.AutoProcessor.from_pretrained(folder), result.outputs[0]
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt", **options)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert result.prompt_token_ids.count(256) == 2 * TOKENS_PER_IMAGE
    expected = model.generate(
        **inputs, max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    actual = torch.tensor([[row[token].logprob for token in range(264)] for row in out.logprobs])
    torch.testing.assert_close(actual, torch.cat(expected.logits).log_softmax(1), atol=1e-4, rtol=0)


def test_speculation_batches_and_preemption_change_nothing(llava, cold):
    cache = KvCacheConfig(max_tokens=112, tokens_per_block=4)
    results = speculative(llava[0], llava[0], max_num_tokens=13, max_seq_len=80, kv_cache_config=cache).chat(
        CHATS, PARAMS
    )
    torch.set_num_threads(1)
    assert list(map(outcome, results)) == [outcome(cold.chat(chat, PARAMS)[0]) for chat in CHATS]
    assert sum(result.metrics.accepted for result in results if 256 in result.prompt_token_ids) > 0
    assert sum(result.metrics.preemptions for result in results) > 0


def test_the_prefix_cache_tells_images_apart(llava, cold):
    llm = LLM(llava[0], block_size=4)
    again = conversation("What is ", {"type": "image_url", "image_url": {"url": data_url(picture(0))}}, " about?")
    first, other, same = (llm.chat(chat, PARAMS)[0] for chat in (CHATS[0], CHATS[3], again))
    assert first.prompt_token_ids == other.prompt_token_ids
    assert [own.num_cached_tokens for own in (first, other, same)] == [0, 12, 36]
    assert outcome(same) == outcome(first) != outcome(other) == outcome(cold.chat(CHATS[3], PARAMS)[0])


def test_each_way_of_giving_an_image():
    image, url = picture(0), data_url(picture(0))
    parts = [
        {"type": "image", "url": url},
        {"type": "image_url", "image_url": url.rstrip("=")},
        {"type": "image_pil", "image_pil": image},
    ]
    exif = Image.Exif()
    exif[0x0112] = 6  # The viewer must turn it clockwise.
    parts.append({"type": "image", "image": data_url(image.rotate(90, expand=True), exif=exif)})
    assert [read_image(part).tobytes() for part in parts] == [image.tobytes()] * 4
    for given, shown in ((Image.new("RGBA", (2, 2)), 255), (Image.new("I;16", (2, 2), 0x4000), 64)):
        assert read_image({"type": "image", "image": data_url(given)}).getpixel((0, 0)) == (shown,) * 3


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([{"type": "image_url", "image_url": {"url": "picture.png"}}], "never fetched"),
        ([{"type": "image", "image": "data:image/png;base64,AAAA"}], "cannot be read as PNG"),
        ([{"type": "image", "image": data_url(picture(0))[:900]}], "cannot be read|base64"),
        ([{"type": "image", "image": data_url(picture(0), "TIFF")}], "cannot be read as PNG"),
        ([{"type": "image", "image": 3}], "PIL image or a data URL"),
        ([{"type": "audio"}], "text and image parts"),
        ([Image.new("1", (8000, 8000))], "8000 x 8000 pixels"),
        ([Image.new("1", (1, 300))], "sides of 200 to 1"),
        ([picture(0)] * 65, "the limit is 64"),
        ([picture(0)] * 8, "too long"),
        ([picture(0), "<image>"], "own text must not hold it"),
    ],
)
def test_a_bad_image_is_refused(cold, parts, message):
    with pytest.raises(ValueError, match=message):
        cold.chat(conversation(*parts))


def test_a_text_model_refuses_images(plain):
    with pytest.raises(ValueError, match="no vision tower"):
        plain.chat(CHATS[0])


def test_images_that_need_more_than_embeddings_are_refused(llava, monkeypatch):
    llm, real = LLM(llava[0]), transformers.LlavaModel.forward

    def forward(self, input_ids, position_ids=None, **rest):
        return real(self, input_ids, position_ids=torch.zeros_like(input_ids), **rest)

    monkeypatch.setattr(transformers.LlavaModel, "forward", forward)
    with pytest.raises(UnsupportedModelError, match="reach its decoder through position_ids"):
        llm.chat(CHATS[0])


def test_truncation_cuts_no_image(cold):
    encode = cold.engine_client.encoder.encode_chat
    whole = encode(CHATS[0])
    needed = len(whole.token_ids) - whole.images[0].positions[0]
    cut = encode(CHATS[0], truncate_prompt_tokens=needed)
    assert (cut.token_ids, cut.images[0].positions) == (whole.token_ids[-needed:], list(range(TOKENS_PER_IMAGE)))
    with pytest.raises(ValueError, match="truncate_prompt_tokens would cut an image"):
        encode(CHATS[0], truncate_prompt_tokens=needed - 1)
