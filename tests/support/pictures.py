"""Pictures to send, and what Transformers computes after them."""

import base64
import io
import json

import numpy as np
from PIL import Image

QWEN_PROCESSOR = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16, "merge_size": 2}


def noise(seed, size=(96, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 6, 3), dtype=np.uint8)).resize(size)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return base64.b64encode(file.getvalue()).decode()


def part_for(data):
    data = data if isinstance(data, str) else encoded(data)
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def asking(*parts, role="user"):
    """A message of texts and pictures."""
    return {
        "role": role,
        "content": [{"type": "text", "text": p} if isinstance(p, str) else part_for(p) for p in parts],
    }


def qwen_inputs(folder, images):
    from transformers.models.qwen2_vl import Qwen2VLImageProcessorPil

    return Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")


def gemma_inputs(folder, images):
    from transformers.models.gemma4 import Gemma4ImageProcessorPil

    settings = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    processed = Gemma4ImageProcessorPil.from_dict(settings)(images, return_tensors="pt")
    return {name: processed[name] for name in ("pixel_values", "image_position_ids")}


def seeing(model, inputs):
    """Transformers' model as an oracle for prompts with those pictures."""

    def oracle(ids, **others):
        return model(ids, mm_token_type_ids=(ids == model.config.image_token_id).long(), **inputs, **others)

    return oracle


def with_a_tower(text_config):
    """The config of a large Qwen as it is released."""
    family, vision = text_config["model_type"].removesuffix("_text"), {"out_hidden_size": text_config["hidden_size"]}
    return {"model_type": family, "text_config": text_config, "vision_config": vision}


def _by_chat(server, data, text, limit, from_a_tool=False):
    content = [part_for(data), {"type": "text", "text": text}]
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": content}]
    messages = [_LOOK, *turns] if from_a_tool else [{"role": "user", "content": content}]
    reply = server.client.chat.completions.create(model="tiny", messages=messages, max_tokens=limit, temperature=0)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def _by_responses(server, data, text, limit, from_a_tool=False):
    content = [
        {"type": "input_image", "image_url": part_for(data)["image_url"]["url"]},
        {"type": "input_text", "text": text},
    ]
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    turns = [call, {"type": "function_call_output", "call_id": "a", "output": content}]
    items = [_LOOK, *turns] if from_a_tool else [{"role": "user", "content": content}]
    reply = server.client.responses.create(model="tiny", input=items, max_output_tokens=limit, temperature=0)
    return reply.output_text, reply.usage.input_tokens


def _by_messages(server, data, text, limit, from_a_tool=False):
    from anthropic import Anthropic

    content = [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"type": "text", "text": text},
    ]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    turns = [call, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content}]}]
    messages = [_LOOK, *turns] if from_a_tool else [{"role": "user", "content": content}]
    client = Anthropic(base_url=server.url.removesuffix("/v1"), api_key="none", max_retries=0)
    reply = client.messages.create(model="tiny", messages=messages, max_tokens=limit, extra_body={"temperature": 0})
    return "".join(
        block.text for block in reply.content
    ), reply.usage.input_tokens + reply.usage.cache_read_input_tokens


_LOOK = {"role": "user", "content": "Look."}
# Each asks about a picture through an official SDK, and gives the answer and the prompt's length.
ASK = {"chat": _by_chat, "responses": _by_responses, "messages": _by_messages}
