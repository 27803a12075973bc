"""Writes the directory of one exported version."""

from pathlib import Path

import keras
import tensorflow as tf

from keras_nodules import zoo
from keras_nodules.serving import contract, warmup
from keras_nodules.storage import write_json

_BATCHING_PARAMETERS = f"""\
max_batch_size {{ value: {contract.MAX_BATCH_SIZE} }}
batch_timeout_micros {{ value: 2000 }}
max_enqueued_batches {{ value: 100 }}
"""


def write_saved_model(model: zoo.Model, card: zoo.Card, directory: Path, model_name: str) -> None:
    """Writes a float32 SavedModel with its contract, warm-up requests and batching parameters.

    Args:
        model: Any model that `zoo.load` accepts.
        card: Its card.
        directory: The directory to create.
        model_name: The name under which it is served.
    """
    with contract.open_portable_signatures(model, card) as signatures:
        metadata = contract.build_contract(card, signatures, model_name)  # Traces them, as ExportArchive requires.
        # With tf.saved_model.save on the model, the server would not find its variables.
        archive = keras.export.ExportArchive()
        names_by_alias = {alias: name for name in signatures for alias in (name, contract.get_pinned_name(name, card))}
        for alias, name in names_by_alias.items():
            archive.add_endpoint(alias, signatures[name])
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        archive.write_out(str(directory), options, verbose=False)
    write_json(directory / "assets.extra" / "contract.json", metadata)
    warmup_inputs = contract.build_warmup_requests(card)
    requests = {alias: warmup_inputs[name] for alias, name in names_by_alias.items()}
    warmup.write_requests(directory / "assets.extra" / warmup.FILE_NAME, model_name, requests)
    # The server cannot batch volumes of different shapes. Omitting this file disables batching for their models.
    if None not in card.input["shape"]:
        (directory / "batching_params.pbtxt").write_text(_BATCHING_PARAMETERS)
