"""Healthy Python workloads: `cache` reads lines, and `threads PORT` serves HTTP."""

import functools
import json
import signal
import socketserver
import sys


@functools.lru_cache(maxsize=1000)
def render(line):
    return json.dumps(line.split() * 5)


def cache():
    for line in sys.stdin:
        print(len(render(line)))


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        body = json.dumps(self.rfile.read().decode().split() * 20)
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body.encode())


def threads(port):
    # An exception from the handler could arrive where the server catches it.
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    with socketserver.ThreadingTCPServer(("127.0.0.1", int(port)), Handler) as server:
        server.timeout = 0.1
        while not signals:
            server.handle_request()


{"cache": cache, "threads": threads}[sys.argv[1]](*sys.argv[2:])
