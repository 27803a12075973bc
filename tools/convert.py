"""usage: keras-nodules convert INPUT... --format=NAME --output=DIR

Converts annotations to the scans.csv, annotations.csv, excluded.csv and masks that `prepare` reads.

  --format     INPUT
  masks        an nnU-Net or Decathlon data set: the directory of imagesTr and labelsTr
  rtstruct     DICOM RT Structure Sets and their CT series
  dicom_seg    DICOM Segmentation objects and their CT series
  monai        MONAI's detection data lists, and the base directory of their images
  luna25       LUNA25's CSV file and its nodule blocks
  lndb         LNDb's trainNodules_gt.csv, scans and masks
  boxes        a CSV file of boxes, then its scans
"""

from absl import flags

from keras_nodules import cli
from keras_nodules.errors import UsageError

FLAGS = flags.FlagValues()
flags.DEFINE_string("format", None, "The format of the annotations.", FLAGS, required=True)
flags.DEFINE_string("output", None, "The directory for the tables and the masks.", FLAGS, required=True)
flags.DEFINE_list(
    "labels",
    None,
    "For masks, rtstruct and dicom_seg: the names of the classes, ROIs or segments that are nodules, such as GTV-1 or "
    "'gtv*'. By default, names like GTV, nodule, tumour and lesion.",
    FLAGS,
)
flags.DEFINE_list(
    "columns", None, "For boxes: FIELD=COLUMN pairs, such as seriesuid=case,minX=x1,maxX=x2,malignant=cancer.", FLAGS
)
flags.DEFINE_string("box_mode", None, "For monai: cccwhd (the default), xyzwhd, xyzxyz or xxyyzz.", FLAGS)
flags.DEFINE_string(
    "coordinates", None, "For monai and boxes: lps (the default) or ras millimetres, or voxel indices.", FLAGS
)
cli.define_overwrite_flag(FLAGS)


def main(arguments: list[str]) -> int:
    """Converts the annotations in `arguments`, and returns the exit status."""
    options = FLAGS.flag_values_dict()
    if FLAGS.columns:
        if invalid_pairs := [pair for pair in FLAGS.columns if "=" not in pair]:
            raise UsageError(f"--columns takes FIELD=COLUMN pairs; received {invalid_pairs[0]!r}")
        pairs = (pair.split("=", 1) for pair in FLAGS.columns)
        options["columns"] = {field.strip(): column.strip() for field, column in pairs}
    from keras_nodules import importers

    return cli.report_failures(importers.convert(arguments, **options))


if __name__ == "__main__":
    cli.run_script()
