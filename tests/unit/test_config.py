import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ray_jobs.cli.parser import main
from securet2i_core.config.loader import load_config, to_yaml
from securet2i_core.config_reference import render_reference
from securet2i_core.utils.errors import UserError

ROOT = Path(__file__).parents[2]
BASE_CONFIG = "backbone: b\nsource: no\ntarget: 1990\npaper:\n  learning_rate: 8e-6\n"

property_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def load_text(tmp_path, content, *overrides):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(str(tmp_path / "c.yaml"), overrides)


def test_bom_line_endings_and_blank_lines_are_accepted(tmp_path):
    config = load_text(tmp_path, BASE_CONFIG)
    assert (config.source, config.target, config.paper.learning_rate) == ("no", "1990", 8e-6)
    assert load_text(tmp_path, "\ufeff\r\n" + BASE_CONFIG.replace("\n", " \r\n\r\n")) == config
    assert load_text(tmp_path, to_yaml(config)).model_dump() == config.model_dump()


@pytest.mark.parametrize("text", ["007", "1.10", "1e3", "0x10", "1_000", "true", "2026-01-08"])
def test_text_values_stay_as_written(tmp_path, text):
    content = f"backbone: b\ntarget: {text}\nforbid: [{text}]\npaper: {{epochs: 1e1}}"
    config = load_text(tmp_path, content, f"permit=[{text}]")
    assert (config.target, config.forbid, config.permit) == (text, [text], [text])
    assert config.paper.epochs == 10


@property_settings
@given(st.text(min_size=1).filter(lambda text: text not in ("no", "null")))
def test_any_text_survives_an_override_and_a_round_trip(tmp_path, text):
    config = load_text(tmp_path, BASE_CONFIG, f"target={text}")
    assert config.target == load_text(tmp_path, to_yaml(config)).target == text


@property_settings
@given(
    st.lists(
        st.sampled_from(
            ["forbid", "sampling", "seed", "<<", "&a ", "*a", "!!int ", ": ", "- ", *"\n []{}?1'#"]
        )
    )
)
def test_any_file_gives_a_config_or_a_user_error(tmp_path, tokens):
    with suppress(UserError):
        assert load_text(tmp_path, BASE_CONFIG + "".join(tokens)).backbone == "b"


def test_relative_paths_start_from_the_config_file(tmp_path):
    for name in ("photos", "other.yaml"):
        (tmp_path / name).touch()
    config = load_text(tmp_path, BASE_CONFIG + "forbid: photos\ncompare: {also: other.yaml}")
    assert config.forbid == [str(tmp_path / "photos")]
    assert config.compare.also == [str(tmp_path / "other.yaml")]


@pytest.mark.parametrize("line", ["forbid: {0}: x", "seed: {0}", "forbid: {0}\nforbid: {0}"])
def test_error_shows_no_part_of_a_password(tmp_path, line):
    with pytest.raises(UserError) as error:
        load_text(tmp_path, BASE_CONFIG + line.format(f"http://a:{'SECRET' * 20}@localhost/a.png"))
    assert "SECRET" not in str(error.value)


def test_overrides_are_typed_by_the_config(tmp_path):
    config = load_text(
        tmp_path, BASE_CONFIG, "paper.epochs=3", "target=art: #1", "forbid=[a, b]", "gpu=false"
    )
    assert (config.paper.epochs, config.paper.learning_rate) == (3, 8e-6)
    assert (config.target, config.forbid, config.gpu) == ("art: #1", ["a", "b"], False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE_CONFIG + "  epoch: 3", r"paper.epoch: unknown key; did you mean paper.epochs\?"),
        (BASE_CONFIG + "t0: 3", r"did you mean sampling.t0\?"),
        (BASE_CONFIG + "forbid: a\nforbid: b", 'duplicate key "forbid"'),
        (BASE_CONFIG + "workers: 0", "workers: .*greater than or equal to 1"),
        (BASE_CONFIG + "lambda_forbid: .nan", "lambda_forbid: .*finite"),
        (BASE_CONFIG + "from: m", "not both"),
        (BASE_CONFIG + "method: max", "needs `recipe: paper`"),
        (BASE_CONFIG.encode("utf-16"), "not UTF-8"),
        (BASE_CONFIG + "forbid: &a [*a]", "limit"),
        ("backbone:\xa0b\nsource: s", "no-break spaces"),
        ("source: s", "`backbone` is missing"),
        ("", "expected lines"),
        (BASE_CONFIG + "sampling.t0: 3", "write `t0:` indented under `sampling:`"),
        (BASE_CONFIG + "forbid: !important a", "line 6.*tag '!important'"),
        (BASE_CONFIG + "seed: !!bool maybe", "not valid YAML"),
        (BASE_CONFIG + "---\nseed: 1", "single document"),
    ],
)
def test_invalid_config_is_one_error(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, content)


def test_invalid_config_exits_2_with_one_message(capsys):
    assert main(["run", "cifar", "--out", "x", "sed=1"]) == 2
    assert capsys.readouterr().err == "securet2i: error: sed: unknown key; did you mean seed?\n"


@pytest.mark.parametrize("name", ["celeba_hq", "church", "bedroom"])
def test_presets_have_the_papers_settings(name):
    config = load_config(name)
    assert (config.paper.learning_rate, config.paper.epochs, config.recipe) == (8e-6, 15, "paper")
    assert len(config.compare.prompts) == 4


def test_the_config_page_is_current():
    assert (ROOT / "docs" / "config.md").read_text() == render_reference()


@pytest.mark.parametrize(
    ("modules", "heavy_modules"),
    [
        ("ray_jobs.cli.parser", "torch numpy pydantic"),
        ("ray_jobs.cli.commands, securet2i_core.data.conversion", "torch ray mlflow"),
        ("ray_jobs.cli.commands, securet2i_core.editors.file_editing", "ray mlflow open_clip"),
    ],
)
def test_commands_import_only_what_they_need(modules, heavy_modules):
    code = f"import sys, {modules}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(heavy_modules.split()) & set(imported)
