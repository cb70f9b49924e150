"""SeaweedFS as a plain process."""

import os
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from infra.service import HERE, LOOPBACK, Service

BUCKETS = ("archive", "results")


class S3(Service):
    N_PORTS = 8

    def __init__(self, folder: Path, port: int, secrets: dict[str, str]) -> None:
        self.endpoint = f"http://{LOOPBACK}:{port}"
        self.access_key, self.secret_key = secrets["S3_ACCESS_KEY"], secrets["S3_SECRET_KEY"]
        self._ports = range(port, port + self.N_PORTS)
        environment = {"PATH": os.environ["PATH"], "BIND": LOOPBACK, "S3_PORT": str(port)}
        command = [str(HERE / "seaweedfs.sh")]
        super().__init__("s3", folder / "s3", command, environment | secrets, self._takes_objects)

    def stop(self) -> None:
        super().stop()
        # SeaweedFS leaves these behind, and has no option for another place.
        for port in self._ports:
            for file in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                with suppress(OSError):
                    file.unlink()

    @property
    def client_environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def objects(self, url: str) -> S3Store:
        return S3Store.from_url(
            url,
            endpoint=self.endpoint,
            access_key_id=self.access_key,
            secret_access_key=self.secret_key,
            region="us-east-1",
            client_options={"allow_http": True, "timeout": timedelta(seconds=30)},
            retry_config={"max_retries": 0},
        )

    def _takes_objects(self) -> bool:
        if not (self.folder / "has-buckets").exists():
            return False
        try:
            for bucket in BUCKETS:
                objects = self.objects(f"s3://{bucket}")
                objects.put(".ready", b"ready")
                objects.delete(".ready")
        except (OSError, BaseError):
            return False
        return True
