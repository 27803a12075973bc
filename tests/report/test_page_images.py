"""The images of the offline scan page, in a browser."""

import dataclasses

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from keras_nodules import cad, ct
from keras_nodules.cad.masks import Mask
from tests.report.browsing import (
    ESCAPE,
    LEFT,
    RIGHT,
    click,
    create_actions,
    decode_data_uri,
    find_all,
    find_element,
    press_keys,
    read_pixels,
    scroll_to,
    wait_for_frame,
    wait_until,
)
from tests.report.page_helpers import get_marker_centre, select_option

pytestmark = pytest.mark.slow

LPS_DIRECTIONS = {"L": (1, 0, 0), "R": (-1, 0, 0), "P": (0, 1, 0), "A": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}


def compute_centroid(mask):
    """Returns the centroid of `mask` as (column, row) from the image's corner."""
    assert mask.any()
    return np.array(ndimage.center_of_mass(mask))[::-1] + 0.5


def get_axis_directions(figure):
    """Returns the LPS directions of right and down, according to the figure's orientation labels."""
    labels = [(side.text, side.rect) for side in find_all(figure, ".side")]
    (left, *_, right), (top, *_, bottom) = (sorted(labels, key=lambda side: side[1][axis]) for axis in "xy")
    axes = np.array([LPS_DIRECTIONS[right[0]], LPS_DIRECTIONS[bottom[0]]])
    np.testing.assert_array_equal(axes, -np.array([LPS_DIRECTIONS[left[0]], LPS_DIRECTIONS[top[0]]]))
    return axes


@pytest.mark.parametrize("orientation", ["LPS", "RAI"])
def test_detail_views_match_orientation_labels_and_scale_bar(orientation, open_page, findings, image, bead):
    body = open_page(scan=ct.read(sitk.DICOMOrient(image, orientation)))
    select_option(body, "#window", "40 400")
    offset = np.subtract(bead, findings[0].position_mm)
    planes = find_all(body, "#finding-1 .plane")
    assert [find_element(plane, ".side.left").text for plane in planes] == ["R", "R", "A"]
    for plane, axis in zip(planes, (2, 1, 0), strict=True):
        canvas = find_element(plane, "canvas")
        np.testing.assert_allclose(
            compute_centroid(read_pixels(canvas)[..., 0] > 60), get_marker_centre(plane), atol=0.6
        )
        find_element(plane, "input").send_keys((RIGHT if offset[axis] > 0 else LEFT) * int(abs(offset[axis])))
        assert f"{'xyz'[axis]} = {bead[axis]:.1f} mm" in plane.text
        actual_offset = compute_centroid(read_pixels(canvas)[..., 0] == 255) - get_marker_centre(plane)
        np.testing.assert_allclose(actual_offset, get_axis_directions(plane) @ offset, atol=0.6)
        scale_bar = find_element(plane, ".scale")
        assert scale_bar.text == "10 mm"
        assert scale_bar.rect["width"] / canvas.rect["width"] * len(read_pixels(canvas)) == pytest.approx(10, abs=0.3)


def test_overview_markers_are_on_the_nodule(open_page, findings, scan):
    body = open_page()
    figure_elements = [*find_all(body, ".overview figure"), find_element(body, "#finding-1 figure")]
    assert [find_element(figure, ".side.right").text for figure in figure_elements] == ["L", "P", "L"]
    for figure in figure_elements:
        image_element = find_element(figure, "image, img")
        grey = decode_data_uri(image_element.get_dom_attribute("href") or image_element.get_dom_attribute("src"))[
            ..., 0
        ]
        column, row = get_marker_centre(figure).astype(int)
        assert grey[row - 2 : row + 3, column - 2 : column + 3].min() > np.median(grey) + 60
        offset_from_centre = get_axis_directions(figure) @ (findings[0].position_mm - scan.get_bounds().mean(axis=0))
        np.testing.assert_allclose(
            get_marker_centre(figure) - np.array(grey.shape[::-1]) / 2, offset_from_centre, atol=0.1
        )


def test_attention_overlay_matches_attention_map(open_page):
    body = open_page()
    assert not find_all(body, "#finding-2 .attention")
    tinted_count = 0
    for plane, canvas in zip(find_all(body, "#finding-1 .plane"), find_all(body, ".attention canvas"), strict=True):
        find_element(plane, "input").send_keys(LEFT * 2 if "Coronal" in plane.text else RIGHT * 2)
        red, _, blue, *_ = np.moveaxis(read_pixels(canvas), 2, 0)
        np.testing.assert_allclose(
            compute_centroid(red > blue) - get_marker_centre(plane), get_axis_directions(plane) @ (8, -8, 8), atol=0.6
        )
        tinted_count += (red > blue).sum()
    assert tinted_count == 3 * 16**2


def test_detail_views_contain_mass_and_its_contour(open_page, scan):
    centre_mm, radii = (0.0, 24.0, -70.0), np.array([20, 30, 45])  # z, y, x
    inside = np.linalg.norm((np.moveaxis(np.indices(2 * radii + 1), 0, -1) - radii) / radii, axis=-1) <= 1
    mask = Mask(inside, ct.Grid(centre_mm - radii[::-1]))
    mass = cad.Finding(centre_mm, 60.0, 0.9, type="solid", kind="mass", mask=mask, long_mm=90.0, short_mm=60.0)
    body = open_page(cad.Findings("a", (), 0.5, masses=(dataclasses.replace(mass, side="left", zone="upper"),)))
    assert "solid mass, 90.0 x 60.0 mm, left upper zone, slice 25" in find_element(body, "#finding-1 h2").text
    for plane, sides in zip(find_all(body, ".plane"), [(90, 60), (90, 40), (60, 40)], strict=True):
        box = body.parent.execute_script("return arguments[0].getBBox()", find_element(plane, "path"))
        np.testing.assert_allclose([box["width"], box["height"]], sides, atol=1.6)
        np.testing.assert_allclose(
            [box["x"] + box["width"] / 2, box["y"] + box["height"] / 2], get_marker_centre(plane), atol=0.6
        )
        assert len(read_pixels(find_element(plane, "canvas"))) == 128


def test_wheel_scrolls_slices_only_in_focused_view(each_browser, open_page, browser, slices, read_dicom):
    from selenium.webdriver.common.action_chains import ScrollOrigin

    def scroll_wheel(*steps):
        initial_scroll = browser.execute_script("return scrollY")
        for step in steps:
            create_actions(browser).scroll_from_origin(
                ScrollOrigin.from_element(find_element(axial, "canvas")), 0, step
            ).perform()
            wait_for_frame(browser)
        return lambda: browser.execute_script("return scrollY") - initial_scroll  # The page scrolls on another thread.

    axial = find_element(open_page(scan=read_dicom(slices)), "#finding-1 .plane")
    scroll_to(axial)
    assert wait_until(scroll_wheel(50)) > 0
    assert "image 15, z = -51.0 mm" in axial.text
    click(find_element(axial, ".viewport"))
    assert scroll_wheel(-120, -120)() == 0
    assert "image 14, z = -49.0 mm" in axial.text
    scroll_wheel(*[-9] * 6)  # a trackpad
    assert "z = -48.0 mm" in axial.text
    press_keys(browser, "c" + ESCAPE)
    assert wait_until(scroll_wheel(50)) > 0
    assert "image 15, z = -51.0 mm" in axial.text


def test_crowded_overview_links_each_marker_to_its_finding(open_page, browser, scan):
    positions = np.random.default_rng(0).normal((0, 20, -70), 9, (18, 3)).tolist() + scan.get_bounds().tolist()
    open_page(
        cad.Findings(
            "a", tuple(cad.Finding(tuple(position), 4.0 + k, 0.9) for k, position in enumerate(positions)), 0.5
        )
    )
    hit_test_script = """return [...document.querySelectorAll(arguments[0])].map((part) => {
        const { x, y, width, height } = part.getBoundingClientRect();
        return document.elementFromPoint(x + width / 2, y + height / 2)?.closest("a").getAttribute("href");
    })"""
    expected_links = [f"#finding-{number}" for number in range(1, 21)]
    assert browser.execute_script(hit_test_script, ".overview text") == expected_links * 2
    assert (
        browser.execute_script(hit_test_script, ".overview figure:first-child .hit-target")[:18] == expected_links[:18]
    )
    click(find_all(browser, ".overview .hit-target")[6])
    assert find_element(browser, ".current").get_dom_attribute("id") == "finding-7"


def test_o_key_toggles_overlays(open_page, browser):
    overlay = find_element(open_page(), "#finding-1 .plane .overlay")
    for expected in (False, True):
        press_keys(browser, "o")
        assert overlay.is_displayed() == expected
