import pandas as pd
import pytest
import SimpleITK as sitk

from keras_nodules import data


@pytest.fixture
def write_shards(tmp_path):
    """A function that prepares {id: (voxels, manifest columns)}, with rows of id, x, y, z, diameter or class."""

    def prepare_scans(scans, nodules, candidates=None, excluded=(), **options):
        for index, (voxels, _) in enumerate(scans.values()):
            sitk.WriteImage(sitk.GetImageFromArray(voxels), tmp_path / f"{index}.mha")
        rows = [{"seriesuid": name, "path": f"{index}.mha", **scans[name][1]} for index, name in enumerate(scans)]
        pd.DataFrame(rows).to_csv(tmp_path / "scans.csv", index=False)

        def write_table(name, rows, last_column):
            pd.DataFrame(rows, columns=["seriesuid", "coordX", "coordY", "coordZ", last_column]).to_csv(
                tmp_path / name, index=False
            )
            return tmp_path / name

        failures = data.prepare(
            [tmp_path / "scans.csv"],
            tmp_path / "shards",
            annotations=[write_table("nodules.csv", nodules, "diameter_mm")],
            candidates=candidates and write_table("candidates.csv", candidates, "class"),
            excluded=[write_table("excluded.csv", excluded, "diameter_mm")] if excluded else [],
            lung_mask=False,
            **options,
        )
        assert failures == []
        return tmp_path / "shards"

    return prepare_scans
