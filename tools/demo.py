"""usage: keras-nodules demo [--output=DIR]

Generates a synthetic chest phantom with known nodules, saves it as phantom.nii.gz, and runs `scan` on it.
"""

from absl import flags

from keras_nodules import cli

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "output", "keras-nodules-demo", "The output directory for the phantom, the tables and the reports.", FLAGS
)
cli.define_overwrite_flag(FLAGS)


def main(arguments: list[str]) -> int:
    """Writes the phantom, runs inference on it, and returns the exit status. `arguments` must be empty."""
    cli.reject_arguments(arguments)
    from keras_nodules import cohort, ct, storage
    from keras_nodules.report import label_map

    options = cohort.Options()
    searcher = cohort.Searcher(FLAGS.output, options, overwrite=FLAGS.overwrite)
    record = searcher.open_output(["phantom"]).get_scan("phantom")
    image, nodules = ct.phantom()
    phantom_path = storage.require_local_path(FLAGS.output) / "phantom.nii.gz"
    # Release 0.2.0 wrote no output manifest for the phantom, but its results list it without an origin.
    output_lock = storage.acquire_output_file(
        phantom_path, "demo", is_legacy_file=lambda _: bool(record and not record.metadata.origin)
    )
    with output_lock, storage.write_atomically(phantom_path) as temporary_path:
        label_map.write_nifti(image, temporary_path)
    print("This is a generated phantom, not a patient. Its nodules are:")
    for x, y, z, diameter in nodules:
        print(f"  {diameter:.0f} mm at ({x:.1f}, {y:.1f}, {z:.1f})")
    (outcome,) = cohort.search(
        [phantom_path], FLAGS.output, options, overwrite=FLAGS.overwrite, on_result=cli.print_result
    )
    print("A finding that matches none of the nodules above is a false positive.")
    print(f"For the report, open {phantom_path.with_name('index.html')}")
    return cli.EXIT_INPUT_ERROR if outcome.findings is None else cli.EXIT_OK


if __name__ == "__main__":
    cli.run_script()
