"""SeaweedFS on loopback, as an S3 store that checks signatures. The fixture `bucket` uses it."""

import contextlib
import json
import os
import shutil
import subprocess
import time
import uuid
from pathlib import Path

import jobs
import pytest

import heterps

# Made up. Real secrets have such signs too.
USER, SECRET = "HETERPSTESTUSER", "made/up+secret0123"
NAME = "heterps"

# No client may ask AWS or a metadata service, or find the profiles of whoever runs the tests.
if not os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://127.0.0.1:"):
    os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:0"
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

_PORTS = [
    f"{server}.port{kind}"
    for server in ("master", "volume", "filer", "s3")
    for kind in ("", ".grpc")
]


class Server:
    def __init__(self, folder):
        self._folder, self._process, self.log = folder, None, folder / "log"
        folder.mkdir()
        self._ports = {flag: jobs.free_port() for flag in _PORTS}
        self.port = self._ports["s3.port"]
        credentials = [{"accessKey": USER, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        """Returns whether it has come to store objects. It keeps those from before a `kill`."""
        from pyarrow import fs

        flags = self._ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "100ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        # The kernel ends it if this process is killed.
        command = ["setpriv", "--pdeathsig", "KILL", "weed", "-logtostderr", "server"]
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [*command, *(f"-{name}={value}" for name, value in flags.items())],
                cwd=self._folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self._folder)},
                stdout=log,
                stderr=log,
            )
        client = fs.S3FileSystem(
            access_key=USER,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{self.port}",
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                client.create_dir(NAME)
                for _ in range(2):  # Once it has a volume, its master takes no write for 15 s.
                    with client.open_output_stream(f"{NAME}/ready") as stream:
                        stream.write(b"ready")
                return True
            time.sleep(0.1)
        return False

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
        for port in self._ports.values():  # No flag moves these.
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink(missing_ok=True)


@contextlib.contextmanager
def running(folder):
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("HETERPS_TEST_ALL") else pytest.skip)("needs SeaweedFS")
    for attempt in range(3):  # Another run of the tests may take a port before it is bound.
        server = Server(folder / str(attempt))
        try:
            if server.start():
                yield server
                return
        finally:
            server.kill()
    pytest.fail(f"SeaweedFS did not start:\n{server.log.read_text()[-3000:]}")


class Bucket:
    """A folder that no other test uses.

    `url(name)` has the credentials and the endpoint in it, and so works in any process.
    `plain_url(name)` needs `environment`, which this process and its new children have.
    `path` is the folder as a `heterps.StorePath`.
    """

    def __init__(self, server, monkeypatch):
        self.server, self._folder = server, f"{NAME}/{uuid.uuid4().hex}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        for name in ("AWS_ENDPOINT_URL_S3", "AWS_SESSION_TOKEN", "AWS_PROFILE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)
        self.path = heterps.as_path(self.url())

    def url(self, name="", port=None, secret=SECRET):
        query = f"endpoint_override=127.0.0.1:{port or self.server.port}&scheme=http"
        return f"s3://{USER}:{secret}@{self._folder}/{name}?{query}&region=us-east-1"

    def plain_url(self, name=""):
        return f"s3://{self._folder}/{name}"

    def upload(self, local, name):
        """Copies a file or a folder into the bucket."""
        for file in local.rglob("*") if local.is_dir() else [local]:
            if file.is_file():
                (self.path / name / str(file.relative_to(local))).write_bytes(file.read_bytes())

    def download(self, name, local):
        """Copies a folder out of the bucket."""
        folder = self.path / name
        for file, stat in folder.listing(recursive=True).items():
            if stat:
                target = local / os.path.relpath(file.key, folder.key)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(file.read_bytes())
