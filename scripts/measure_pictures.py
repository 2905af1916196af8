"""Time SmolVLM on a drawn picture beside Transformers, in turns, and a second turn that resends the picture.

python -m scripts.measure_pictures
"""

import argparse
import base64
import io
import time
from statistics import median

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from dflash_trt import Options, load

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture in detail."


def drawn(text: str, size: tuple[int, int]) -> Image.Image:
    picture, (width, height) = Image.new("RGB", size, "white"), size
    font = ImageFont.load_default(min(height // 2, width // 6))
    ImageDraw.Draw(picture).text((width // 2, height // 2), text, "black", font, "mm")
    return picture


def question_about(picture: Image.Image) -> dict[str, object]:
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}],
    }


class Transformers:
    def __init__(self) -> None:
        self._processor = AutoProcessor.from_pretrained(MODEL)
        self.tokenizer = self._processor.tokenizer
        self._model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)

    def answer(self, picture: Image.Image, question: str, limit: int) -> tuple[list[int], list[int], list[float]]:
        """Give the prompt's tokens, the answer's, and the seconds until each of those."""
        self._moments, started = list[float](), time.perf_counter()
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[picture], return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        output = self._model.generate(**inputs, max_new_tokens=limit, do_sample=False, streamer=self)
        return prompt, output[0, len(prompt) :].tolist(), [moment - started for moment in self._moments[1:]]

    def put(self, _tokens: object) -> None:
        self._moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=3)
    theirs, ratios = Transformers(), []
    with load(MODEL) as engine:

        def timed(messages: list[dict[str, object]]) -> tuple[object, list[float]]:
            started = time.perf_counter()
            with engine.stream(messages, Options(max_new_tokens=64)) as stream:
                moments = [time.perf_counter() - started for _ in stream]
                return stream.result(), moments

        for number in range(parser.parse_args().pictures + 1):  # the first warms both up
            picture = drawn(f"HELLO {42 + number}", (1920, 1080) if number else (512, 128))
            prompt, new, their_moments = theirs.answer(picture, QUESTION, 64)
            result, moments = timed([asked := question_about(picture)])
            _, later = timed([asked, result.message, {"role": "user", "content": "What is the number?"}])
            assert (result.prompt_ids, result.token_ids) == (prompt, new), "the tokens differ from Transformers'"
            decoding = (their_moments[-1] - their_moments[0]) / (moments[-1] - moments[0])
            ratios.append((moments[0] / their_moments[0], decoding, later[0] / moments[0]))
            print(
                f"{len(prompt)} and {len(new)} tokens, the first after {moments[0]:.2f} s:",
                *(f"{r:.3f}" for r in ratios[-1]),
            )
    first, decoding, second = map(median, zip(*ratios[1:], strict=True))
    print(f"The first token takes {first:.2f}x Transformers' time, and decoding is {decoding:.2f}x as fast.")
    print(f"A second turn's first token takes {second:.3f}x the first turn's time.")


if __name__ == "__main__":
    main()
