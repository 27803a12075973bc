"""The equivalents of `cad.load` and `cad.view` that run inference on a server."""

from __future__ import annotations

import importlib.util
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_nodules import zoo
from keras_nodules.errors import InputError, UsageError
from keras_nodules.storage import PathLike

if TYPE_CHECKING:
    from keras_nodules import cad

DEFAULT_TIMEOUT_S = 300.0


class Server:
    """A client of a TF Serving instance that serves each model's export.

    Model cards are read locally, and the server must have the weights that they identify. Every failure of the server
    raises an `InputError`.

    Args:
        address: HOST:PORT of the gRPC API.
        timeout: The timeout of one request, in seconds.
        tls: True to trust the public certificate authorities, or a PEM file of the certificates to trust.
        names: The served name by architecture, for exports with a `name`. The default is the architecture's name.

    Raises:
        UsageError: `address` or `timeout` is invalid, or the serving extra is not installed.
        InputError: `tls` is not a readable PEM file.

    Example:
        >>> findings = Server("localhost:8500").load()(ct.read("path/to/scan"))
    """

    def __init__(
        self,
        address: str,
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        tls: bool | PathLike = False,
        names: Mapping[str, str] | None = None,
    ) -> None:
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+]):\d{1,5}", address):
            raise UsageError(f"the server address must be HOST:PORT, such as localhost:8500; received {address!r}")
        if not 0 < timeout < math.inf:
            raise UsageError(f"the server timeout must be a number of seconds above 0; received {timeout}")
        if not importlib.util.find_spec("tensorflow_serving"):
            raise UsageError("using a server needs the serving extra of keras-nodules")
        self.address, self.timeout, self.names = address, timeout, dict(names or {})
        self._tls = tls if isinstance(tls, bool) else _read_certificates(Path(tls))

    def load(
        self,
        detector: zoo.Model = zoo.DEFAULT_DETECTOR,
        reducer: zoo.Model | None = zoo.DEFAULT_REDUCER,
        malignancy: zoo.Model | None = zoo.DEFAULT_MALIGNANCY_MODEL,
        meter: zoo.Model | None = zoo.DEFAULT_MEASUREMENT_MODEL,
        threshold: float | None = None,
        false_alarms: float | None = None,
        segmenter: zoo.Model = zoo.DEFAULT_SEGMENTER,
    ) -> cad.Cascade:
        """Builds a cascade like `cad.load`, with its networks on the server.

        Args:
            detector: The detector, as a zoo name or a training run.
            reducer: The false-positive reduction model, or None.
            malignancy: The malignancy model, or None.
            meter: The measurement model, or None.
            threshold: The minimum probability of a finding. The default comes from the model cards.
            false_alarms: The target number of false positives per scan, as an alternative to `threshold`.
            segmenter: The model for large lesions. It runs in this process: one cheap pass with a large output.

        Returns:
            The cascade.

        Raises:
            InputError: The server cannot run one of the models.
        """
        from keras_nodules import cad

        def build_predictor(model: zoo.Model) -> Any:
            return cad.view(model) if model is segmenter else self.view(model)

        models = detector, reducer, malignancy, meter
        options: dict[str, Any] = {"threshold": threshold, "false_alarms": false_alarms, "segmenter": segmenter}
        return cad.load(*models, **options, predictor_factory=build_predictor)

    def view(self, model: zoo.Model) -> Any:
        """Builds a predictor like `cad.view`, after a test request to the server has succeeded.

        Args:
            model: A zoo name or a training run.

        Returns:
            A `cad.Detector` or a `cad.PatchModel`.

        Raises:
            InputError: The server cannot run `model`.
        """
        card = zoo.card(model)
        from keras_nodules.cad import views
        from keras_nodules.serving import contract, grpc_runner
        from keras_nodules.tasks.base import DEFAULT_SIGNATURE

        model_name = self.names.get(card.architecture, card.architecture)
        runner = grpc_runner.GrpcRunner(self.address, model_name, card, timeout=self.timeout, tls=self._tls)
        runner(DEFAULT_SIGNATURE, **contract.build_warmup_requests(card)[DEFAULT_SIGNATURE])
        return views.build_predictor(runner, card)


def _read_certificates(path: Path) -> bytes:
    try:
        pem = path.read_bytes()
    except OSError as error:
        raise InputError(path, str(error.strerror)) from error
    if b"-----BEGIN CERTIFICATE-----" not in pem:
        raise InputError(path, "not a certificate in PEM format")
    return pem
