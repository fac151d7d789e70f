"""An S3 server on loopback: moto's, behind a layer that logs requests and refuses some.

moto enforces S3's smallest part of 5 MiB, and pages listings at 1,000 keys.
"""

import contextlib
import dataclasses
import json
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclasses.dataclass(frozen=True)
class Bucket:
    port: int
    name: str
    #: The server's folder.
    folder: str

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def environment(self, host="127.0.0.1"):
        """Dummy keys, and nothing else to look up."""
        return {
            "AWS_ENDPOINT_URL": f"http://{host}:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }

    def connect(self, **more):
        """For the rest of this process, which is a rank."""
        import s3fs

        for name in [each for each in os.environ if each.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(self.environment(), **more)
        return s3fs.S3FileSystem(use_listings_cache=False)

    def refuse(self, method="", part="", status=0, times=None):
        """Answers such requests with an error, from now on. Without arguments, none."""
        rule = {"method": method, "part": part, "status": status, "times": times}
        Path(self.folder, f"{self.name}.rule").write_text(json.dumps(rule))

    def requests(self):
        """Each as its method, its path with the query, and the bytes of its range."""
        lines = Path(self.folder, f"{self.name}.log").read_text().splitlines()
        return [tuple(json.loads(each)) for each in lines]


@dataclasses.dataclass(frozen=True)
class Server:
    port: int
    folder: str
    process: int

    def new_bucket(self):
        name = f"bucket-{secrets.token_hex(4)}"
        _DIRECT.open(urllib.request.Request(f"http://127.0.0.1:{self.port}/{name}", method="PUT"))
        return Bucket(self.port, name, self.folder)


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield Server(int(process.stdout.readline()), folder, process.pid)
            finally:
                process.kill()


def _serve(folder):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    moto = create_backend_app("s3")

    def application(environ, respond):
        method, path = (
            environ["REQUEST_METHOD"],
            f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}",
        )
        bucket = environ["PATH_INFO"].split("/")[1]
        first, _, last = (
            environ.get("HTTP_RANGE", "bytes=1-0").removeprefix("bytes=").partition("-")
        )
        with Path(folder, f"{bucket}.log").open("a") as log:
            print(json.dumps([method, path, int(last) + 1 - int(first)]), file=log)
        file = Path(folder, f"{bucket}.rule")
        rule = json.loads(file.read_text() or "{}") if file.exists() else {}
        if (
            rule.get("status")
            and rule["times"] != 0
            and rule["method"] in method
            and rule["part"] in path
        ):
            if rule["times"]:
                file.write_text(json.dumps(rule | {"times": rule["times"] - 1}))
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[rule["status"]]
            respond(f"{rule['status']} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return moto(environ, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve(sys.argv[1])
