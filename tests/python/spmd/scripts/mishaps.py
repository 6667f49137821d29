"""What goes wrong on rank 1 of each script: it waits for a file, and later it raises."""

import os
import sys
import time

GATE, STALL, FAIL = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])


def befall(step, loss):
    if os.environ["RANK"] != "1":
        return
    while step == STALL and not os.path.exists(GATE):
        time.sleep(0.1)
    if step == FAIL:
        raise ValueError(f"a bad batch, with a loss of {loss.item().hex()}")
