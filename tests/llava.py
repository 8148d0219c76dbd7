"""A tiny Llava with its processor, and pictures for it."""

import base64
import io

import numpy as np
import transformers
from PIL import Image

from tests.factories.drafters.heads.made import FAVOURED, favour
from tests.models import TINY, randomised, save_tokenizer

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)
TOKENS_PER_IMAGE = 16


def save_llava(folder, *, narrow=False, **text):
    """The image token is 256, in a vocabulary that is padded for it."""
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": "<image>"})
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    strategy = {"vision_feature_select_strategy": "default"}
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "chat_template": TEMPLATE, **strategy}
    transformers.LlavaProcessor(pictures, tokenizer, **options).save_pretrained(folder)
    tower = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8, **tower},
        text_config={"model_type": "llama", **TINY, "num_hidden_layers": 8, "vocab_size": 264, **text},
        image_token_index=256,
        **strategy,
    )
    model = randomised(transformers.LlavaForConditionalGeneration(config))
    if narrow:
        model.lm_head.weight.data = favour(model.lm_head.weight.data, FAVOURED)
    model.save_pretrained(folder)
    return model


def picture(seed, size=(40, 48)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


def data_url(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data.getvalue()).decode()}"


def conversation(*parts):
    typed = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else part
        if isinstance(part, dict)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": typed}]
