"""The command line with a slow device, on which some prompts go wrong, so that tests can catch each stage."""

import time

import torch

from dflash_trt.cli.main import main
from dflash_trt.decode.decoder import Decoder
from tests.support.driving import state_of

OVERFLOW, CRASH = 270, 271  # as a prompt's first token


def slow_down():
    prefill, launch = Decoder.prefill, Decoder.launch

    def slow_prefill(decoder, chunks):
        time.sleep(1.0 if any(chunk.features is None for chunk in chunks.values()) else 0)
        if any(chunk.tokens[0] == CRASH for chunk in chunks.values()):
            raise RuntimeError("the device fell off the bus")
        pending = prefill(decoder, chunks)
        for slot in (slot for slot, chunk in chunks.items() if chunk.tokens[0] == OVERFLOW):
            for tensor in state_of(decoder.target, slot):
                tensor[:, :, 0] = torch.nan
        return pending

    def slow_launch(*arguments):
        time.sleep(0.1)
        return launch(*arguments)

    Decoder.prefill, Decoder.launch = slow_prefill, slow_launch


if __name__ == "__main__":
    slow_down()
    main()
