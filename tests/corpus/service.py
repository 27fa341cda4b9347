"""Python workloads: `threads PORT` serves HTTP, and the others read lines. `objects` and `pages` grow."""

import collections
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


def remember(history, line):
    history.append({word: word * 8 for word in line.split()})


def objects(limit=None):
    history = collections.deque(maxlen=limit and int(limit))
    for line in sys.stdin:
        print(len(json.dumps(line.split() * 5)))
        remember(history, line)


def keep_page(kept, line):
    kept[line] = line * 20


def pages():
    kept = {}
    for line in sys.stdin:
        print(len(line * 100))
        keep_page(kept, line)


globals()[sys.argv[1]](*sys.argv[2:])
