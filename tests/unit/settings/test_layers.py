from hypothesis import given
from hypothesis import strategies as st

from fl_sim.settings.layers import parse_arguments


@given(
    st.dictionaries(
        st.from_regex(r"[a-z][a-z_]{0,6}", fullmatch=True),
        st.integers() | st.booleans() | st.floats(-9, 9) | st.sampled_from(["add", "norm,head"]),
    )
)
def test_arguments_as_text_equal_the_table(arguments):
    assert (
        parse_arguments("method_args", ",".join(f"{k}={v}" for k, v in arguments.items()))
        == arguments
    )
