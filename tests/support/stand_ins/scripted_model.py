"""The command line, with a model that says what its prompt tells it to. Everything around the model is real."""

import json
import re
from dataclasses import replace

from dflash_trt.cli.main import main
from dflash_trt.runtime.jobs import JobMaker
from dflash_trt.text.chat.tools import NO_TOOLS


def say(text):
    """Put this in the last message, for that answer."""
    return f"SAY{json.dumps(text)}"


def follow_scripts():
    make = JobMaker.choices

    def scripted(maker, prompts, variants, *use):
        jobs, tokenizer = make(maker, prompts, variants, *use), maker._chat.tokenizer
        last_message = tokenizer.decode(prompts[0], skip_special=False).split("<|im_start|>user")[-1]
        if jobs[0].grammar:  # given the choice, it gives a typed answer and no further call, and it wastes no spaces
            bias = dict(zip(tokenizer.continuation("{ \n"), (50.0, -50.0, -50.0), strict=True))
            return [replace(job, options=replace(job.options, logit_bias=bias)) for job in jobs]
        if script := re.search(r'SAY("(?:[^"\\]|\\.)*")', last_message):
            told = replace(variants[0], choice=[json.loads(script[1])], raw=True)
            return [replace(job, grammar=make(maker, prompts, [told], NO_TOOLS)[0].grammar) for job in jobs]
        return jobs

    JobMaker.choices = scripted


if __name__ == "__main__":
    follow_scripts()
    main()
