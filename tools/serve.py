"""usage: keras-nodules serve --output=DIR

Starts the reading room. It receives scans by C-STORE to KERAS_NODULES, by upload or from a watched directory, and runs
inference as `scan` does. Readers review them in the browser, and the results are sent to a PACS. Ctrl-C stops it.
Research software, not a medical device.
"""

import contextlib
import signal
from pathlib import Path

from absl import flags

from keras_nodules import cli, storage, web
from keras_nodules.errors import UsageError

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "The results directory: a new one, or one written by `scan`.", FLAGS)
flags.DEFINE_integer("dicom_port", 11112, "The port for C-STORE and C-ECHO. 0 selects a free port.", 0, 65535, FLAGS)
flags.DEFINE_string(
    "dicom_host",
    "127.0.0.1",
    "The address that the DICOM server binds to. A non-loopback address requires --senders.",
    FLAGS,
)
flags.DEFINE_list("senders", [], "The allowed DICOM senders, as [TITLE@]ADDRESS: PACS@10.0.0.5,10.1.0.0/24.", FLAGS)
flags.DEFINE_string("ae_title", "KERAS_NODULES", "The AE title of the service, both called and calling.", FLAGS)
flags.DEFINE_string("send_to", None, "The DICOM destination of the results, as TITLE@HOST:PORT.", FLAGS)
flags.DEFINE_list("send_objects", "sr,seg,images,pdf", "What is sent: SR, SEG, key images and PDF report.", FLAGS)
flags.DEFINE_string("pacs", None, "Where priors are queried and retrieved, as TITLE@HOST:PORT.", FLAGS)
flags.DEFINE_string("watch", None, "A directory to watch. New files in it are copied and processed.", FLAGS)
flags.DEFINE_float(
    "quiet",
    2,
    "The idle timeout of a series, in seconds: inference starts after this long without a new file.",
    0,
    3600,
    FLAGS,
)
flags.DEFINE_float(
    "study_timeout", 60, "The results of a study are sent after this many seconds without a new file.", 0, 86400, FLAGS
)
flags.DEFINE_float(
    "retention_days",
    None,
    "Delete received files after this many days, except those that are needed as priors.",
    0,
    None,
    FLAGS,
)
cli.define_inference_flags(FLAGS)
cli.define_overwrite_flag(FLAGS)
web.define_flags(FLAGS)


def main(arguments: list[str]) -> int:
    """Runs the service until it is interrupted, and returns the exit status. `arguments` must be empty."""
    cli.reject_arguments(arguments)
    if web.manage_accounts(FLAGS):
        return cli.EXIT_OK
    if not FLAGS.output:
        raise UsageError("--output is missing: pass the directory for the results and reader decisions")
    from keras_nodules import pacs

    config = web.ServerConfig.from_flags(FLAGS)
    settings = pacs.Settings(
        output=storage.require_local_path(FLAGS.output).absolute(),
        options=cli.get_inference_options(FLAGS),
        overwrite=FLAGS.overwrite,
        imports=tuple(cli.imported_modules),
        ae_title=FLAGS.ae_title,
        host=FLAGS.dicom_host,
        port=FLAGS.dicom_port,
        senders=tuple(map(pacs.Sender.parse, FLAGS.senders)),
        destination=pacs.Peer.parse(FLAGS.send_to) if FLAGS.send_to else None,
        send_objects=tuple(name.lower() for name in FLAGS.send_objects),
        archive=pacs.Peer.parse(FLAGS.pacs) if FLAGS.pacs else None,
        watch=Path(FLAGS.watch).absolute() if FLAGS.watch else None,
        series_timeout_s=FLAGS.quiet,
        study_timeout_s=FLAGS.study_timeout,
        retention_days=FLAGS.retention_days,
    )
    with (
        contextlib.suppress(KeyboardInterrupt),
        pacs.Service(settings) as service,
        web.run_server(service, config) as url,
    ):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Reading room: {url}\nDICOM: {settings.ae_title}@{settings.host}:{service.port}", flush=True)
        service.wait_until_ready()
        print("The models are loaded. Research software, not a medical device.", flush=True)
        while True:
            signal.pause()
    return cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
