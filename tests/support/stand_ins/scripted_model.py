"""The command line, with a model that says what its prompt tells it to. Everything around the model is real."""

import json
import re
from dataclasses import replace

from dflash_trt.cli.main import main
from dflash_trt.runtime.jobs import JobMaker


def say(text):
    """Put this in the last message, for that answer."""
    return f"SAY{json.dumps(text)}"


def follow_scripts():
    make = JobMaker.__call__

    def scripted(maker, prompt_ids, options, *use):
        job, tokenizer = make(maker, prompt_ids, options, *use), maker._chat.tokenizer
        last_message = tokenizer.decode(prompt_ids, skip_special=False).split("<|im_start|>user")[-1]
        if job.constraint:  # given the choice, it gives a typed answer and no further call, and it wastes no spaces
            bias = dict(zip(tokenizer.continuation("{ \n"), (50.0, -50.0, -50.0), strict=True))
            return replace(job, options=replace(options, logit_bias=bias))
        if script := re.search(r'SAY("(?:[^"\\]|\\.)*")', last_message):
            told = replace(options, choice=[json.loads(script[1])], raw=True)
            return replace(job, constraint=make(maker, prompt_ids, told).constraint)
        return job

    JobMaker.__call__ = scripted


if __name__ == "__main__":
    follow_scripts()
    main()
