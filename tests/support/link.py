"""A network link on loopback that can be cut: what is sent meanwhile vanishes, and nobody is told."""

import contextlib
import socket
import threading


class Link:
    def __init__(self, port):
        self.is_cut = False
        self._to, self._sockets = ("127.0.0.1", port), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self):
        """No connection that has lost bytes goes on."""
        self._drop(self._sockets)
        self.is_cut = False

    def close(self):
        self._drop([self._listener, *self._sockets])

    def _drop(self, sockets):
        for each in list(sockets):
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(self._to)]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self.is_cut:
                    target.sendall(data)
