import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from zoapmc.blackbox.fixed_width import FieldFormatError, format_fixed_width
from zoapmc.blackbox.rendering import RenderedFile


def render_template(directory, text, value):
    (directory / "card").write_text(text)
    value = np.asarray(value)
    return RenderedFile(directory / "card", {"k": value.shape}).render({"k": value[None]}, 1).decode()


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("{{k:8.4f}}    2.50", -1012.3457, "-1012.35    2.50"),
        ("{{k:8.4f}}", 1.5, "  1.5000"),
        ("{{k:8.4f}}", 9999999.4, "9999999."),
        ("{{k:8.4f}}", -1.23456e20, "-1.23e20"),
        ("{{k:10.4e}}", -1.23456e-5, "-1.2346e-5"),
        ("{{k:<6}}|", 1 / 3, ".33333|"),
        ("{{k:1.6e}}", -1.5, "-1.500000e+00"),
        ("{{k:3d}} {{k:.0f}}", 4.0, "  4 4"),
        ("{{k}}", 3, "3"),
        ("{{k[3]}} {{ k[1, 0]:5.1f}} {{k[0][1]}}", [[1.0, 2.0], [3.0, 4.0]], "4.0   3.0 2.0"),
    ],
)
def test_a_field_keeps_its_width(tmp_path, text, value, expected):
    assert render_template(tmp_path, text, value) == expected


@pytest.mark.parametrize(
    ("text", "value"), [("{{k:4.1f}}", -1e20), ("{{k:3d}}", 4.5), ("{{k:3.0f}}", 1234.0)]
)
def test_unrepresentable_value_raises_field_format_error(tmp_path, text, value):
    with pytest.raises(FieldFormatError):
        render_template(tmp_path, text, value)


@given(st.floats(-1e300, 1e300, allow_subnormal=False), st.integers(8, 26))
@example(-9.9999999e-100, 8)
@example(1e-5, 8)
@example(99999999.9, 9)
def test_fixed_width_number_has_a_decimal_point_and_nearly_full_precision(value, width):
    text = format_fixed_width(value, width)
    assert len(text) <= width and "." in text
    assert float(text) == pytest.approx(value, rel=0.5 * 10.0 ** (8 - width), abs=0)
