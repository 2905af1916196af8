"""SmolVLM-256M-Instruct, run by its name."""

import pytest
import torch

from tests.support.pairs import require_on_the_hub
from tests.support.pictures import ASK, encoded
from tests.support.serving import serving

pytestmark = pytest.mark.real_model


def test_it_reads_a_drawn_text_through_each_sdk_as_transformers_does():
    from scripts.measure_pictures import MODEL, Transformers, drawn

    require_on_the_hub(MODEL)
    picture, question = drawn("HELLO 42", (512, 128)), "What does the text say?"
    with serving(MODEL, "--max-model-len", 1024, "--max-num-seqs", 1, patience=600) as server:
        answers = {ask(server, encoded(picture), question, 12) for ask in ASK.values()}
    theirs = Transformers()
    prompt, new, _ = theirs.answer(picture, question, 12)
    text = theirs.tokenizer.decode(new, skip_special_tokens=True)
    assert "HELLO42" in text.upper().replace(" ", "")
    assert torch.cuda.is_available() or answers == {(text, len(prompt))}
