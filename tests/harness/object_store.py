"""MinIO on loopback, and a wire in front of it that can break, stall and damage answers."""

import os
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from harness.live import until
from tidelane.host.listening import free_port

MINIO = Path(__file__).parents[2] / ".testbeds/minio/bin/minio"
KEY_ID, SECRET_KEY = "tidelane-test", "a-secret-key-for-the-test"


class Minio:
    def __init__(self, folder):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        env = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET_KEY, "HOME": str(folder)}
        env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
        self._process = subprocess.Popen(
            [MINIO, "server", "--quiet", f"--address=127.0.0.1:{self.port}", folder / "drive"],
            env=env | {"PATH": os.defpath},
            stdout=subprocess.DEVNULL,
        )
        config = Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
        session = boto3.Session(KEY_ID, SECRET_KEY, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.url, config=config)
        until(self._has_bucket, 60)

    def put(self, key, data):
        self.client.put_object(Bucket="corpus", Key=key, Body=data)

    def put_in_parts(self, key, parts):
        target = {"Bucket": "corpus", "Key": key}
        target["UploadId"] = self.client.create_multipart_upload(**target)["UploadId"]
        sent = [
            {
                "PartNumber": n,
                "ETag": self.client.upload_part(**target, PartNumber=n, Body=p)["ETag"],
            }
            for n, p in enumerate(parts, 1)
        ]
        self.client.complete_multipart_upload(**target, MultipartUpload={"Parts": sent})

    def keys(self, prefix):
        listed = self.client.list_objects_v2(Bucket="corpus", Prefix=prefix)
        return [each["Key"] for each in listed.get("Contents", ())]

    def close(self):
        self._process.kill()
        self._process.wait()

    def _has_bucket(self):
        with suppress(BotoCoreError, ClientError):
            return self.client.create_bucket(Bucket="corpus")
        return False


class Wire:
    """Its faults strike each connection once that has carried `after` bytes of answers."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.carried, self.after, self.fault = 0, 0, None
        """`fault` is "cut", "stall" or "flip"."""
        self.struck = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                threading.Thread(target=self._ask, args=(near, far), daemon=True).start()
                threading.Thread(target=self._answer, args=(near, far), daemon=True).start()

    def _ask(self, near, far):
        with suppress(OSError), near, far:
            while data := near.recv(1 << 16):
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)

    def _answer(self, near, far):
        carried = 0
        with suppress(OSError):
            while data := far.recv(1 << 16):
                if self.fault and carried <= self.after < carried + len(data):
                    self.struck.set()
                    if self.fault == "stall":
                        return
                    if self.fault == "cut":
                        break
                    data, carried = data[:-1] + bytes([data[-1] ^ 1]), -len(data)
                carried += len(data)
                self.carried += len(data)
                near.sendall(data)
            near.shutdown(socket.SHUT_RDWR)
