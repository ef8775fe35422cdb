"""What the pool's test workers run. It imports no torch, so they start quickly."""

import os
import time

from coda_agent.bench.record import Result


def measure(job, blame):
    results = dict(job.settled)
    for name in (name for name in job.contenders if name not in results):
        blame(None if name == "unblamed" else name)
        if name == "crashes":
            os._exit(7)
        if name in ("raises", "unblamed"):
            raise RuntimeError("illegal address\nand much advice")
        if name == "hangs":
            time.sleep(600)
        results[name] = Result(status="timed", us=job.case.m, spread=0, setting=str(os.getpid()))
    return results
