import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from PIL import Image

from autodeploy import LLM, CheckpointError, KvCacheConfig, SamplingParams, UnsupportedModelError
from autodeploy.base.allowance import Allowance, OverAllowance
from autodeploy.chat.images import MAX_IMAGES, read_image
from autodeploy.factories.target.vision_tower import Tower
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
    assert [result.num_cached_tokens for result in (first, other, same)] == [0, 12, 36]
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


def give_images_other_positions(monkeypatch):
    real = transformers.LlavaModel.forward

    def forward(self, input_ids, position_ids=None, **rest):
        if rest.get("pixel_values") is not None:
            position_ids = torch.zeros_like(input_ids)
        return real(self, input_ids, position_ids=position_ids, **rest)

    monkeypatch.setattr(transformers.LlavaModel, "forward", forward)


def test_images_that_need_more_than_embeddings_are_refused(llava, monkeypatch):
    llm = LLM(llava[0])
    give_images_other_positions(monkeypatch)
    with pytest.raises(UnsupportedModelError, match="reach its decoder through position_ids"):
        llm.chat(CHATS[0])


def test_such_a_model_keeps_no_tower_and_starts_again_without_its_processor(tmp_path, monkeypatch):
    save_llava(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(Tower, "__init__", None)
    with monkeypatch.context() as patch:
        give_images_other_positions(patch)
        first = LLM(tmp_path)
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", None)
    for llm in (first, LLM(tmp_path)):
        assert llm.chat(CHATS[2], PARAMS)[0].prompt == "[user]No picture.>"
        with pytest.raises(UnsupportedModelError, match="reach its decoder through position_ids"):
            llm.chat(CHATS[0])


def test_a_processor_that_cannot_be_loaded_stops_only_what_needs_it(llava, tmp_path):
    shutil.copytree(llava[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "processor_config.json").write_text("{")
    llm = LLM(tmp_path)
    assert len(llm.generate("hello", PARAMS)[0].outputs[0].token_ids) == 20
    with pytest.raises(CheckpointError, match=r"the processor in .* cannot be loaded"):
        llm.chat(CHATS[0])


def test_truncation_cuts_no_image(cold):
    client = cold.engine_client
    whole = client.encoder.encode_chat(CHATS[0]).token_ids
    needed = len(whole) - whole.index(256)
    cut = client.encoder.encode_chat(CHATS[0], truncate_prompt_tokens=needed)
    request = client.prepare(cut, PARAMS, streaming=False).sequences[0].request
    assert (request.prompt, request.images[0].positions) == (whole[-needed:], list(range(TOKENS_PER_IMAGE)))
    with pytest.raises(ValueError, match="truncate_prompt_tokens would cut an image"):
        client.encoder.encode_chat(CHATS[0], truncate_prompt_tokens=needed - 1)


@pytest.fixture
def tower_runs(monkeypatch):
    """Returns how many there have been since it was last called."""
    real, runs = Tower.embeddings, []
    monkeypatch.setattr(Tower, "embeddings", lambda *arguments: runs.append(1) or real(*arguments))

    def count():
        since = len(runs)
        runs.clear()
        return since

    return count


def ask(llm, chat, salt=None):
    client = llm.engine_client
    return client.start(client.encoder.encode_chat(chat)._replace(cache_salt=salt), PARAMS, streaming=False).result()


def test_an_image_is_shared_only_within_a_salt_and_until_a_reset(llava, cold, tower_runs):
    llm, runs = LLM(llava[0]), []
    for salt in ("one", "other", None, "one", None):
        ask(llm, CHATS[0], salt)
        runs.append(tower_runs())
    assert runs == [1, 1, 1, 0, 0]
    llm.reset_prefix_cache()
    for engine in (llm, cold, cold):
        ask(engine, CHATS[0])
        assert tower_runs() == 1


def test_a_conversation_of_the_most_images_embeds_each_once(tmp_path, tower_runs, monkeypatch):
    monkeypatch.setattr("autodeploy.runtime.image_cache.free_bytes", lambda: 0)
    save_llava(tmp_path, num_hidden_layers=1, max_position_embeddings=1100)
    llm, pictures = LLM(tmp_path), list(map(picture, range(MAX_IMAGES)))
    ask(llm, conversation(*pictures[:-1]))
    assert tower_runs() == MAX_IMAGES - 1
    assert ask(llm, conversation(*pictures)).num_cached_tokens > 900
    assert tower_runs() == 1


def test_the_cache_keeps_to_its_bytes_and_changes_no_output(llava, cold, tower_runs):
    llm, chat = LLM(llava[0]), conversation(*map(picture, range(3)), picture(0))
    expected = outcome(ask(cold, chat))
    cache = llm.engine_client.input_processor.image_cache
    cache.max_bytes = 2 * TOKENS_PER_IMAGE * 64 * 4
    tower_runs()
    for runs in (3, 1, 1):
        assert (outcome(ask(llm, chat)), tower_runs()) == (expected, runs)
        assert sum(states.untyped_storage().nbytes() for states in cache._kept.values()) == cache.max_bytes


def test_no_further_image_is_embedded_for_a_client_that_has_left(cold, tower_runs, monkeypatch):
    allowance, real = Allowance(60), Tower.embeddings
    monkeypatch.setattr(Tower, "embeddings", lambda *given: setattr(allowance, "is_revoked", True) or real(*given))
    with pytest.raises(OverAllowance):
        allowance.run(lambda: ask(cold, CHATS[1]))
    assert tower_runs() == 1


def test_counting_tokens_and_a_refused_request_do_not_run_the_tower(cold, tower_runs):
    assert cold.engine_client.encoder.unlimited().encode_chat(CHATS[1]).token_ids.count(256) == 2 * TOKENS_PER_IMAGE
    with pytest.raises(ValueError, match="outside the vocabulary"):
        cold.chat(CHATS[1], SamplingParams(stop_token_ids=[999]))
    assert tower_runs() == 0


@contextlib.contextmanager
def paused_in_the_tower(llm, chat, monkeypatch):
    """Yields the future of that chat's result."""
    real, paused, resume = Tower.embeddings, threading.Event(), threading.Event()

    def embeddings(*arguments):
        if not paused.is_set():
            paused.set()
            assert resume.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Tower, "embeddings", embeddings)
    with ThreadPoolExecutor(1) as thread:
        try:
            result = thread.submit(ask, llm, chat)
            assert paused.wait(60)
            yield result
        finally:
            resume.set()


def test_a_running_tower_holds_up_no_other_request(llava, cold, monkeypatch):
    llm, expected = LLM(llava[0]), [outcome(ask(cold, chat)) for chat in CHATS]
    ask(llm, CHATS[1])
    with paused_in_the_tower(llm, CHATS[0], monkeypatch) as slow:
        others = [outcome(ask(llm, chat)) for chat in CHATS[1:]]
    assert [outcome(slow.result()), *others] == expected


def test_a_thread_that_starts_beside_a_tower_has_all_threads(cold, monkeypatch):
    torch.set_num_threads(2)
    with paused_in_the_tower(cold, CHATS[0], monkeypatch), ThreadPoolExecutor(1) as thread:
        assert thread.submit(torch.get_num_threads).result() == 2
