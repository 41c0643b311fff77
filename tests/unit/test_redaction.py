import pickle
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from securet2i_core.utils.errors import DivergedError, UserError
from securet2i_core.utils.progress import print_message
from securet2i_core.utils.redaction import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://alice:pw@host/a.png?signature=x&b=y", "http://***@host/a.png?***"),
        ("https://token@host:8080/a", "https://***@host:8080/a"),
        ("postgresql+psycopg2://u:p@s/s#?@db/mlflow", "postgresql+psycopg2://***@db/mlflow"),
        ("cannot use http://u:two words@host: refused", "cannot use http://***@host: refused"),
        ("http://u:123/abc@host/a", "http://***@host/a"),
        ("https://host/a.png?abc: no such file", "https://host/a.png?***: no such file"),
        (
            "retries exceeded with url: /a?sig=x (Caused",
            "retries exceeded with url: /a?*** (Caused",
        ),
        ("host=db password=x user=u", "host=db password=*** user=u"),
        ("{'Authorization': 'Bearer abc'}", "{'Authorization': 'Bearer ***'}"),
        ("['http://u:p@a/1', 'http://v:q@b/2']", "['http://***@a/1', 'http://***@b/2']"),
        ("http://u:p@a/1,http://v:q@b/2", "http://***@a/1,http://***@b/2"),
    ],
)
def test_credentials_are_removed(text, expected):
    assert redact(text) == expected == redact(expected)


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/icon@2x.png: no such file",
        "http://localhost:5000/api refused alice@example.com",
        "models:/name@champion",
        "sqlite:////data/me@home/mlflow.db",
        "/photos/why?.png",
        "sed: unknown key; did you mean seed?",
    ],
)
def test_other_text_is_unchanged(text):
    assert redact(text) == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(string.ascii_letters + string.digits + string.punctuation, max_size=8))
def test_no_part_of_any_password_remains(affix):
    assert "SECRET" not in redact(
        f"cannot use https://alice:{affix}SECRET{affix}@host/api: refused"
    )


def test_secret_environment_values_are_removed(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "correct-horse")
    monkeypatch.setenv("PWD", "/home/alice")
    assert redact("/home/alice: correct-horse was rejected") == "/home/alice: *** was rejected"


def test_errors_and_messages_are_redacted(capsys):
    error = pickle.loads(pickle.dumps(DivergedError("http://u:p@host")))
    assert isinstance(error, UserError) and str(error) == "http://***@host"
    print_message("http://u:p@host")
    assert capsys.readouterr().err == "http://***@host\n"
