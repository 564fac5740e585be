"""The first process of the guest that is snapshotted: a server that also keeps writing to its disk.

It takes one line on vsock or TCP port 80. `hello` gets a count and random bytes, `write` starts or
stops the writer, and any other line is a shell command.
"""

import os
import socket
import subprocess
import threading
import time

writing = threading.Event()
writer_is_idle = threading.Lock()
greetings = 0


def write_for_ever() -> None:
    for count in range(1 << 62):
        writing.wait()
        with writer_is_idle:
            if writing.is_set():
                with open(f"/srv/file-{count % 20}", "wb") as file:
                    file.write(os.urandom(3000 * (count % 7)))
                    os.fsync(file)
        time.sleep(3)


def answer(line: str) -> bytes:
    global greetings
    if line == "hello":
        greetings += 1
        return f"{greetings} {os.urandom(16).hex()}".encode()
    if line in ("write on", "write off"):
        with writer_is_idle:
            writing.set() if line == "write on" else writing.clear()
        return b""
    script = f"exec 2>&1; {line} || echo failed with $?"
    return subprocess.run(
        script, shell=True, stdout=subprocess.PIPE, check=False
    ).stdout


def serve(listener: socket.socket) -> None:
    while True:
        stream, _ = listener.accept()
        try:
            with stream, stream.makefile() as lines:
                stream.sendall(answer(lines.readline().strip()) + b"\n")
        except OSError:
            # A restored guest has lost the streams that it had.
            pass


def listen(family: int, address: object) -> socket.socket:
    listener = socket.socket(family)
    listener.bind((address, 80))
    listener.listen()
    return listener


os.environ["PATH"] = "/usr/sbin:/usr/bin"
subprocess.run(["mount", "-t", "proc", "proc", "/proc"], check=True)
threading.Thread(target=write_for_ever).start()
threading.Thread(target=serve, args=[listen(socket.AF_INET, "")]).start()
vsock = listen(socket.AF_VSOCK, socket.VMADDR_CID_ANY)
print("the server is ready", flush=True)
serve(vsock)
