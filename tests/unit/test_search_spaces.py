import pytest

from securet2i_core.experiments.sweep import load_space
from securet2i_core.utils.errors import UserError


@pytest.mark.parametrize("name", ["switch", "blur", "paper"])
def test_shipped_spaces_load(name):
    space = load_space(name, ["trials=3", "seed=7"])
    assert (space.file.trials, space.config.seed) == (3, 7)


def test_a_range_over_an_integer_key_is_marked_as_such(tmp_path):
    search = "{switch.teach_updates: {uniform: [100, 900]}, lambda_forbid: {uniform: [1, 2]}}"
    (tmp_path / "s.yaml").write_text(f"search: {search}")
    assert load_space(str(tmp_path / "s.yaml")).integer_keys == {"switch.teach_updates"}


def test_a_space_cannot_search_what_trials_share(tmp_path):
    (tmp_path / "s.yaml").write_text("search: {sampling.t0: {choice: [300, 400]}}")
    with pytest.raises(UserError, match="which trials share"):
        load_space(str(tmp_path / "s.yaml"))
