"""A plain loopback socket between two processes, with the same cipher and size of frame."""

import ctypes
import json
import os
import socket
import sys
from collections.abc import Iterator

import measures
import numpy

FRAME, TAG = 256 << 10, 32
KEY = NONCE = bytes(32)  # Their values do not change the work.
POINTER, LENGTH = ctypes.c_void_p, ctypes.c_ulonglong

sodium = ctypes.CDLL(f"{sys.base_prefix}/lib/libsodium.so")
sodium.sodium_init()
encrypt, decrypt = sodium.crypto_aead_aegis256_encrypt, sodium.crypto_aead_aegis256_decrypt
encrypt.argtypes = [POINTER, POINTER, POINTER, LENGTH, POINTER, LENGTH, POINTER, POINTER, POINTER]
decrypt.argtypes = [POINTER, POINTER, POINTER, POINTER, LENGTH, POINTER, LENGTH, POINTER, POINTER]
room = numpy.zeros(FRAME + TAG, numpy.uint8)
frame, frame_address = memoryview(room), room.ctypes.data


def parts(address: int, size: int) -> Iterator[tuple[int, int]]:
    return ((address + at, min(FRAME, size - at)) for at in range(0, size, FRAME))


def serve(link: socket.socket, largest: int) -> None:
    source = numpy.ones(largest, numpy.uint8)
    address = source.ctypes.data
    while size := int.from_bytes(link.recv(8, socket.MSG_WAITALL)):
        for start, length in parts(address, size):
            encrypt(frame_address, None, start, length, None, 0, None, NONCE, KEY)
            link.sendall(frame[: length + TAG])


def time_of_read(link: socket.socket, size: int) -> float:
    target = numpy.zeros(size, numpy.uint8)
    address = target.ctypes.data

    def read() -> None:
        link.sendall(size.to_bytes(8))
        for start, length in parts(address, size):
            link.recv_into(frame, length + TAG, socket.MSG_WAITALL)
            decrypt(start, None, None, frame_address, length + TAG, None, 0, NONCE, KEY)

    seconds = measures.time_of_copy(read, size)
    assert target.min() == 1
    return seconds


def main(sizes: list[int]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in (near, far):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if os.fork() == 0:
        near.close()
        serve(far, max(sizes))
    else:
        with near:
            print("figures", json.dumps({"read": [time_of_read(near, size) for size in sizes]}))
        os.wait()


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]])
