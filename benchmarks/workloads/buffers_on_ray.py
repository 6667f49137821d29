"""Ray's object store at its best: one process puts and gets, so no call is timed."""

import json
import sys

import measures
import numpy
import ray


def times(size: int) -> tuple[float, float]:
    source, target = numpy.ones(size, numpy.uint8), numpy.zeros(size, numpy.uint8)
    return (
        measures.time_of_copy(lambda: ray.get(ray.put(source)), size),
        measures.time_of_copy(lambda: numpy.copyto(target, ray.get(ray.put(source))), size),
    )


if __name__ == "__main__":
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
    share, read = zip(*(times(int(size)) for size in sys.argv[1:]), strict=True)
    print("figures", json.dumps({"share": share, "read": read}), flush=True)
