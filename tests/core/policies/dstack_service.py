"""A plugin service on dstack's own models, with dstack's CLI beside it. Runs in the client's interpreter.

It prints its port, and then applies each file that its input names. Its change would show if made twice.
"""

import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

from dstack._internal.cli.main import main
from dstack.plugins.builtin import rest_plugin


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        kind = self.path.removeprefix("/base/apply_policies/on_").removesuffix("_apply").capitalize()
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = getattr(rest_plugin, f"{kind}SpecRequest").model_validate_json(body, extra="forbid")
        configuration = request.spec.configuration
        marks = (configuration.tags or {}).get("marks", "")
        configuration.tags = {"marks": f"{marks}{request.user}-{request.project}"}
        error = "Not on Fridays" if configuration.name == "friday" else None
        reply = getattr(rest_plugin, f"{kind}SpecResponse")(spec=request.spec, error=error)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(reply.model_dump_json().encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    for path in sys.stdin.read().split():
        print("$", flush=True)
        sys.argv = ["dstack", "apply", "-d", "-y", "-f", path]
        with suppress(SystemExit):
            main()
