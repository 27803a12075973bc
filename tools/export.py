"""usage: keras-nodules export --model=NAME --output=DIR [--format=onnx]

Writes a SavedModel for TF Serving to DIR/<version>, with warm-up requests and a contract, and DIR/models.config.
With --format=onnx, writes model.onnx and the contract to DIR/<version>.
"""

from absl import flags

from keras_nodules import cli, serving, zoo
from keras_nodules.zoo import runtime

FLAGS = flags.FlagValues()
flags.DEFINE_string("model", None, f"The model to export: {cli.MODEL_HELP}.", FLAGS, required=True)
flags.DEFINE_string(
    "output", None, "The model's base directory, which has one subdirectory per version.", FLAGS, required=True
)
flags.DEFINE_integer(
    "version", None, "The version number, which must not exist yet. By default, the next one.", 1, None, FLAGS
)
flags.DEFINE_enum("format", "saved_model", serving.FORMATS, "The file format. onnx needs the onnx extra.", FLAGS)
flags.DEFINE_string("name", None, "The name under which the model is served. By default, its architecture's.", FLAGS)


def main(arguments: list[str]) -> int:
    """Exports the model, prints its path, and returns the exit status. `arguments` must be empty."""
    cli.reject_arguments(arguments)
    zoo.card(FLAGS.model)  # Rejects an unknown model before the slow import of TensorFlow.
    runtime.start_tensorflow()
    print(serving.export(FLAGS.model, FLAGS.output, version=FLAGS.version, format=FLAGS.format, name=FLAGS.name))
    return cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
