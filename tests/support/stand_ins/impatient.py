"""The command line with the server's waits and budgets shrunk, so that tests need not sit them out."""

import os
import resource
import time
from pathlib import Path

from dflash_trt.cli.main import main
from dflash_trt.decode.decoder import Decoder
from dflash_trt.serve import answering, connections, service, visits
from tests.support.stand_ins.scripted_model import follow_scripts

GATE = "IMPATIENT_GATE"  # the start, and every prefill, waits while there is a file of this name


def wait_at_the_gate(owner, method):
    real = getattr(owner, method)

    def waiting(*arguments):
        while Path(os.environ[GATE]).exists():
            time.sleep(0.01)
        return real(*arguments)

    setattr(owner, method, waiting)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    answering.HEARTBEAT_S, connections.SENDING_S, visits.MOST_BYTES = 0.002, 3, 48 << 20
    wait_at_the_gate(service.Service, "warm_up")
    wait_at_the_gate(Decoder, "prefill")
    follow_scripts()
    main()
