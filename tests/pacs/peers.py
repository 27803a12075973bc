"""The remote ends of the service's connections, all on loopback."""

import contextlib
import http.client
import io
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pydicom
import pynetdicom
import pytest
from pydicom import uid
from pynetdicom import evt, sop_class

from keras_nodules import pacs

OUTER_NAMESPACE_VARIABLE = "KERAS_NODULES_TEST_OUTER_NETWORK_NAMESPACE"
RESULT_CLASSES = (
    *(uid.Comprehensive3DSRStorage, uid.SegmentationStorage),
    *(uid.SecondaryCaptureImageStorage, uid.EncapsulatedPDFStorage),
)


def wait_until(condition, timeout_s=900):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_s} s"
        time.sleep(0.2)
    return value


def require_executable(name, package):
    return shutil.which(name, path="/usr/bin:/usr/sbin:/usr/local/bin") or pytest.skip(f"needs Debian's {package}")


def encode_dataset(dataset):
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def send_datasets(port, datasets):
    """Sends `datasets` on one association, and yields each status until it breaks."""
    entity = pynetdicom.AE("SCANNER")
    for class_uid in {dataset.SOPClassUID for dataset in datasets}:
        entity.add_requested_context(class_uid, uid.ExplicitVRLittleEndian)
    association = entity.associate("127.0.0.1", port, ae_title=pacs.AE_TITLE)
    for dataset in datasets:
        if not association.is_established:
            return
        yield association.send_c_store(dataset).get("Status")
    association.release()


class Archive:
    """A PACS that keeps every object, including duplicates, and responds with `status`. C-FIND ignores most keys."""

    def __init__(self, port):
        self.peer, self.status, self.received = pacs.Peer("ARCHIVE", "127.0.0.1", port), 0, []
        self.series, self.moved = [], []
        self._entity = pynetdicom.AE("ARCHIVE")

    def start(self, classes=RESULT_CLASSES):
        models = (
            sop_class.StudyRootQueryRetrieveInformationModelFind,
            sop_class.StudyRootQueryRetrieveInformationModelMove,
        )
        for class_uid in [*classes, *models]:
            self._entity.add_supported_context(class_uid)
        handlers = [(evt.EVT_C_STORE, self._store), (evt.EVT_C_FIND, self._find), (evt.EVT_C_MOVE, self._move)]
        self._entity.start_server(("127.0.0.1", self.peer.port), block=False, evt_handlers=handlers)

    def stop(self):
        self._entity.shutdown()

    def list_reports(self):
        return [dataset for dataset in self.received if dataset.Modality == "SR"]

    def _store(self, event):
        self.received.append(event.dataset)
        return self.status

    def _find(self, event):
        for tags in self.series:
            if event.identifier.StudyInstanceUID in ("", tags["StudyInstanceUID"]):
                (match := pydicom.Dataset()).update(tags)
                yield 0xFF00, match

    def _move(self, event):
        """Reports a move without sub-operations, or an unknown destination if `status` is an error."""
        yield (None, None) if self.status else ("127.0.0.1", self.peer.port)
        self.moved.append(event.identifier.SeriesInstanceUID)
        yield 0


class Orthanc:
    """It has no setting for the address that it binds to, so it starts only in a test's own network namespace."""

    def __init__(self, directory, ports):
        self._directory, self._process = directory, None
        self._http_port, self.peer = ports[0], pacs.Peer("ORTHANC", "127.0.0.1", ports[1])

    def start(self, service_title, service_port):
        assert os.environ[OUTER_NAMESPACE_VARIABLE] != str(Path("/proc/self/ns/net").readlink())
        config = {
            **dict.fromkeys(["StorageDirectory", "IndexDirectory"], str(self._directory)),
            **dict.fromkeys(["RemoteAccessAllowed", "AuthenticationEnabled"], False),
            **dict.fromkeys(["DicomAlwaysAllowStore", "DicomAlwaysAllowEcho"], False),
            **dict.fromkeys(["DicomCheckModalityHost", "DicomCheckCalledAet"], True),
            "HttpPort": self._http_port,
            "DicomPort": self.peer.port,
            "DicomAet": self.peer.title,
            "DicomModalities": {"room": [service_title, "127.0.0.1", service_port]},
        }
        self._directory.mkdir(exist_ok=True)
        (self._directory / "orthanc.json").write_text(json.dumps(config))
        log_path = self._directory / "log"
        with log_path.open("w") as log:
            command = [require_executable("Orthanc", "orthanc"), self._directory / "orthanc.json"]
            self._process = subprocess.Popen(command, stderr=log, env={"TCP_NODELAY": "1", "LANG": "C.UTF-8"})
        wait_until(lambda: "Orthanc has started" in log_path.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log_path.read_text()

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def send_request(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._http_port, timeout=300)) as connection:
            connection.request(
                "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body
            )
            response = connection.getresponse()
            content = response.read()
        assert response.status == 200, content
        return content if path.endswith("/file") else json.loads(content)

    def import_study(self, datasets):
        """Stores the `datasets` of one study, and returns Orthanc's id for it."""
        (study_id,) = {self.send_request("/instances", encode_dataset(dataset))["ParentStudy"] for dataset in datasets}
        return study_id

    def list_instances(self, modality):
        """Returns the stored objects of `modality`, by SeriesNumber."""
        ids = self.send_request("/tools/find", {"Level": "Instance", "Query": {"Modality": modality}})
        datasets = [pydicom.dcmread(io.BytesIO(self.send_request(f"/instances/{name}/file"))) for name in ids]
        return sorted(datasets, key=lambda dataset: (dataset.SeriesNumber, dataset.InstanceNumber))
