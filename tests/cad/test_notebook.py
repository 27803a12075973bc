import dataclasses

import bs4
import matplotlib
import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib import pyplot

from keras_nodules import cad, ct

POSITION_MM = (12.0, -7.0, 20.0)


@pytest.fixture(scope="module")
def image():
    """A box of 9 x 5 x 3 mm at `POSITION_MM`, in an image whose x axis is flipped and whose y spacing is 0.5 mm."""
    voxels = np.full((60, 120, 80), -900, np.int16)
    voxels[39:42, 42:51, 24:33] = 50
    image = sitk.GetImageFromArray(voxels)
    image.SetOrigin((40, -30, -20))
    image.SetSpacing((1, 0.5, 1))
    image.SetDirection((-1, 0, 0, 0, 1, 0, 0, 0, 1))
    return image


@pytest.fixture
def findings():
    mask = cad.Mask(np.ones((3, 5, 9), bool), ct.Grid(np.subtract(POSITION_MM, (4, 2, 1))))
    finding = cad.Finding(POSITION_MM, 6, 0.9, mask=mask, malignancy=0.25)
    models = {"malignancy": {"name": "mine", "sha256": "", "labels": "pathology"}}
    return cad.Findings("<i>scan</i>", (finding,), 0.5, ("a <b> lung is truncated",), models)


def test_repr_and_html_show_findings_labels_and_review_reasons(findings):
    page = bs4.BeautifulSoup(findings._repr_html_(), "html.parser")
    assert (len(page.select("tbody tr")), page.select("i")) == (1, [])
    for text in (repr(findings), page.text):
        for expected in ("<i>scan</i>: 1 finding", "probability", "0.25", "Malignancy is pathology.", "a <b> lung"):
            assert text.count(expected) == 1
    uncalibrated = dataclasses.replace(findings, is_calibrated=False)
    assert "probability" not in repr(uncalibrated) + uncalibrated._repr_html_()
    assert "REVIEW" in dataclasses.replace(findings, candidates=())._repr_html_()


def test_to_label_map_matches_the_original_grid(findings, image):
    label_map = findings.to_label_map(image)
    assert (label_map.GetSize(), label_map.GetDirection()) == (image.GetSize(), image.GetDirection())
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.Execute(label_map)
    assert statistics.GetLabels() == (1,) and statistics.GetPhysicalSize(1) == pytest.approx(135, abs=1)
    assert statistics.GetCentroid(1) == pytest.approx(POSITION_MM, abs=0.2)


def test_plot_draws_voxels_and_contour_at_their_world_positions(findings, image):
    matplotlib.use("agg")
    figure = findings[0].plot(image, size_mm=20)
    pyplot.close(figure)
    for axes, world_axes in zip(figure.axes, [[0, 1], [0, 2], [1, 2]], strict=True):
        mesh, contour = axes.collections
        centre, sides = np.take(POSITION_MM, world_axes), np.take((9, 5, 3), world_axes)
        cell_centres = mesh.get_coordinates()[:-1, :-1] + 0.5
        np.testing.assert_allclose(cell_centres[mesh.get_array() > -400].mean(axis=0), centre, atol=0.1)
        np.testing.assert_allclose(contour.get_paths()[0].get_extents(), [centre - sides / 2, centre + sides / 2])
    assert [axes.yaxis_inverted() for axes in figure.axes] == [True, False, False]
