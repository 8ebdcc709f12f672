"""What loadgen's replicas and readers run: `python -m hostler.loadgen.listener`.

It answers every connection to its port with an empty HTTP 200, and does no work.
"""

import contextlib
import os
import socket


def main() -> None:
    with socket.create_server(("", int(os.environ["HOSTLER_PORT"]))) as server:
        while True:
            with server.accept()[0] as connection, contextlib.suppress(OSError):
                connection.settimeout(1)
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


if __name__ == "__main__":
    main()
