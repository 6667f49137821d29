"""A bare round trip between two processes, with no pickling."""

import json
import os
import tempfile

import measures
import zmq

with tempfile.TemporaryDirectory() as folder:
    if (echo := os.fork()) == 0:
        socket = zmq.Context().socket(zmq.REP)
        socket.bind(f"ipc://{folder}/echo")
        while message := socket.recv():
            socket.send(message)
        os._exit(0)
    socket = zmq.Context().socket(zmq.REQ)
    socket.connect(f"ipc://{folder}/echo")
    seconds = measures.median_time(lambda: (socket.send(b"x"), socket.recv()), 2000)
    socket.send(b"")
    os.waitpid(echo, 0)
print("figures", json.dumps({"round trip": seconds}))
