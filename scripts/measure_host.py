"""The host's work for each round of many requests with steady arrivals, and how much of it a GPU would wait for.

    python scripts/measure_host.py BUNDLE [REQUESTS]

It runs a GPU's scheduling on a CPU, with and without launching a round before the last is read. The models' own work
is left out of the times, so any small bundle will do.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from dflash_trt.bench.crowd import Crowd, Traffic
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode.outcome import Pending
from dflash_trt.decode.prefill import Prefiller
from dflash_trt.decode.round import Round
from dflash_trt.runtime.placement import Reuse
from dflash_trt.runtime.scheduler import Scheduler
from dflash_trt.startup.args import EngineArgs
from dflash_trt.startup.launch import open_models

ROUNDS = 200


class Stopwatch:
    """This thread's CPU time in the device's work, and while the device has none queued."""

    def __init__(self) -> None:
        self.on_the_device = self.idle = 0.0
        self._unread, self._idle_since = 0, time.thread_time()
        for owner, name in ((Round, "run"), (Prefiller, "_read"), (Prefiller, "_first_tokens")):
            setattr(owner, name, self._as_the_devices(getattr(owner, name), has_record=name != "_read"))
        Pending.outcomes = self._as_a_wait(Pending.outcomes)  # type: ignore[method-assign]

    def _as_the_devices(self, work: Callable[..., Any], has_record: bool) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.thread_time()
            self.idle += 0 if self._unread else started - self._idle_since
            result = work(*arguments)
            self._idle_since = time.thread_time()
            self.on_the_device += self._idle_since - started
            self._unread += has_record
            return result

        return timed

    def _as_a_wait(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def timed(pending: Pending) -> Any:
            self._unread, self._idle_since = self._unread - 1, time.thread_time()
            return read(pending)

        return timed


def main(folder: str, requests: str = "32") -> None:
    traffic, watch = Traffic(int(requests)), Stopwatch()
    args = EngineArgs(backend="torch", threads=1, max_model_len=512, max_num_seqs=traffic.requests)
    models = open_models(Bundle.open(folder), args)
    with models.backend.active():
        for may_overlap in (False, True):
            decoder = models.decoder(lookup=True)
            scheduler = Scheduler(decoder, models._policy(decoder, "auto", None), Reuse(), traffic.requests)
            scheduler.may_overlap = may_overlap
            (crowd := Crowd(scheduler, traffic)).run(traffic.answer_tokens)
            watch.on_the_device = watch.idle = crowd.arrivals = 0
            started = time.thread_time()
            crowd.run(ROUNDS)
            on_the_host = time.thread_time() - started - watch.on_the_device
            print(
                f"{'Overlapped' if may_overlap else 'In turn'}, with {crowd.arrivals / ROUNDS:.2f} arrivals a round: "
                f"the host works {on_the_host / ROUNDS * 1e3:.2f} ms a round, "
                f"and the device waits {watch.idle / ROUNDS * 1e3:.2f} ms"
            )
            scheduler.flights.land()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
