"""An emulator of Google Cloud Storage on loopback, and clients that know of nothing else."""

import contextlib
import os
import socketserver
import subprocess
import sys
import threading
import urllib.parse

from gcp_storage_emulator import server, storage
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import buckets

from tests.checkpoints.support import ROOT

PLACEHOLDER = "anonymous"


class Objects(storage.Storage):
    def _write_config_to_file(self):
        """It would write out the list of all objects at each change."""


class Emulator(socketserver.TCPServer):
    """Serves the bucket `pods`, and notes each request's method, path and authorization.

    It is no `HTTPServer`, which may ask a name server what its address is called.
    """

    request_queue_size = 256

    def __init__(self):
        self.storage, self.requests = Objects(use_memory_fs=True), []
        self.before_request = lambda method, path: None
        buckets.create_bucket("pods", self.storage)
        super().__init__(("127.0.0.1", 0), lambda *given: Handler(self.storage, *given))

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A client may be killed.
            super().handle_error(request, address)

    def names(self, prefix=""):
        return [x["name"] for x in self.storage.get_file_list("pods", prefix or None)[0]]

    def copy(self, source, target):
        """Copies the objects whose names start with `source`."""
        for name in self.names(source):
            content, new = self.storage.get_file("pods", name), target + name.removeprefix(source)
            about = self.storage.get_file_obj("pods", name) | {"name": new}
            self.storage.create_file("pods", new, content, about)

    def python(self, *arguments, home):
        """Starts a client. It inherits no proxy and no cloud settings, and has an empty home."""
        address = f"127.0.0.1:{self.server_address[1]}"
        inherited = ("PATH", "LD_LIBRARY_PATH", "XLA_", "OPENBLAS_", "PYTHON")
        environment = {k: v for k, v in os.environ.items() if k.startswith(inherited)} | {
            "HOME": str(home),
            "JAX_PLATFORMS": "cpu",
            "EPATH_USE_TF": "0",  # TensorFlow's client knows of no emulator.
            # gcsfs: anonymous, without its probe of the machine and its gRPC control plane.
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "1",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_API_USE_CLIENT_CERTIFICATE": "false",
            "NO_GCE_CHECK": "true",
            # TensorStore has no anonymous mode, but with this word it looks for no credentials.
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": PLACEHOLDER,
            # Or Orbax would ask Google's own service what kind of bucket this is.
            "TENSORSTORE_GCS_BACKEND": "gcs",
            # If a client should look for a metadata service after all, it comes here and is seen.
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        }
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


class Handler(server.RequestHandler):
    def parse_request(self):
        if parsed := super().parse_request():
            self.server.requests.append((self.command, self.path, self.headers["Authorization"]))
            self.server.before_request(self.command, self.path)
        return parsed

    def end_headers(self):
        """The service names the generation of what it sends, which a rewrite has to quote."""
        path, _, query = self.path.partition("?")
        if "alt=media" in query:
            with contextlib.suppress(NotFound):
                name = urllib.parse.unquote(path.partition("/o/")[2])
                generation = self.storage.get_file_obj("pods", name)["generation"]
                self.send_header("x-goog-generation", generation)
        super().end_headers()


@contextlib.contextmanager
def running():
    with Emulator() as emulator:
        thread = threading.Thread(target=emulator.serve_forever)
        thread.start()
        try:
            yield emulator
        finally:
            emulator.shutdown()
            thread.join()
