"""A training loop in which rank 2 goes wrong at the fourth step, in the way that the argument names."""

import datetime
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

CULPRIT = 2


def misbehave(how, group):
    if how == "sleep":
        time.sleep(3600)
    elif how == "raise":
        raise KeyError("label")
    elif how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "mismatch":
        dist.broadcast(torch.ones(1024), src=0, group=group)
    else:
        sys.exit(f"there is no fault called {how}")


def main():
    dist.init_process_group("gloo")
    dist.barrier()
    # Starting may take long on a busy machine, so only this group has a short timeout.
    group = dist.new_group(timeout=datetime.timedelta(seconds=20))
    for step in range(6):
        if step == 3 and dist.get_rank() == CULPRIT:
            misbehave(sys.argv[1], group)
        dist.all_reduce(torch.ones(1024), group=group)
        print(f"step {step} done", flush=True)
    dist.destroy_process_group()


main()
