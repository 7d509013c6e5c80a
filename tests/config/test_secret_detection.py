"""Which values count as credentials, and their removal from data, text and exceptions."""

import traceback

import pytest

from latentzero.config import secrets
from latentzero.config.secrets import REDACTED
from latentzero.core.errors import EnvError, SettingError

SECRET = "dummy-s3cr3t"


@pytest.mark.parametrize(
    "name",
    [
        "api_key",
        "apiKey",
        "APIKEY",
        "X-Api-Key",
        "password",
        "db_passwd",
        "pwd",
        "token",
        "HF_TOKEN",
        "client_secret",
        "auth",
        "Authorization",
        "credentials",
        "aws_secret_access_key",
        "private_key",
        "exchange_key",
        "key",
        "cookie",
        "api_key_2",
        "accessToken",
        "mnemonic",
    ],
)
def test_value_under_a_credential_name_is_redacted_at_any_depth(name):
    env_kwargs = {name: SECRET, "servers": [{"port": 8000, name: [SECRET]}]}
    expected = {name: REDACTED, "servers": [{"port": 8000, name: [REDACTED]}]}
    assert secrets.redact_secrets(env_kwargs) == expected


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:{}@db.invalid:5432/prices",
        "reader/{}@db.invalid:1521/prices",
        "redis://:{}@db.invalid",
        "https://{}@git.invalid/data.git",
        "https://feed.invalid/v1?symbol=A&apikey={}&days=3",
        "https://feed.invalid:8080/blob?sv=1&sig={}",
        "Server=db.invalid;Uid=user;Pwd={};Database=prices",
        "host=db.invalid password='{}' user=reader",
        "simulator --token {} --fast",
        "X-Api-Key: {}",
        "Bearer {}",
        '{{"user": "reader", "password": "{}"}}',
    ],
)
def test_only_the_credential_inside_a_string_is_redacted(template):
    redacted = secrets.redact_secrets({"source": template.format(SECRET)})
    assert redacted == {"source": template.format(REDACTED)}
    assert secrets.redact_secrets(redacted) == redacted


def test_list_items_numbers_and_known_token_formats_are_redacted():
    env_kwargs = {"args": ["-v", "--password", "x"], "pin": 4321, "model": "sk-" + "0" * 24}
    assert secrets.redact_secrets(env_kwargs) == {
        "args": ["-v", "--password", REDACTED],
        "pin": REDACTED,
        "model": REDACTED,
    }


def test_ordinary_arguments_are_unchanged():
    env_kwargs = {
        "max_tokens": 4096,
        "token_budget": 5000,
        "token_price": 1500.0,
        "base_token": "USDC",
        "pad_token": "<pad>",
        "tokenizer": "gpt2",
        "secret_length": 4,
        "secret": 7,
        "use_auth": True,
        "api_key": None,
        "key": "position",
        "obs_key": "robot0_eef_pos",
        "token_file": "token.txt",
        "author": "someone",
        "url": "https://feed.invalid:8080/v1?user=a@b.invalid",
        "mission": "pass the token to the Basic controller",
    }
    assert secrets.redact_secrets(env_kwargs) == env_kwargs


def test_chained_exception_keeps_its_type_and_traceback_without_the_credential():
    env_kwargs = {"url": "db://user:p%40ss-1@db.invalid", "password": "it's\\x"}
    cause = ConnectionError("p@ss-1", env_kwargs)
    with (
        pytest.raises(EnvError, match=r"^login failed$") as exception_info,
        secrets.redact_errors(env_kwargs),
    ):
        raise EnvError("login failed") from cause
    text = "".join(traceback.format_exception(exception_info.value))
    assert "ConnectionError" in text and not any(part in text for part in ("ss-1", "it's"))


def test_missing_credential_is_named_and_a_given_one_fills_its_nested_dict():
    stored = secrets.redact_secrets({"db": {"host": "db.invalid", "password": SECRET}, "grid": {"width": 3}})
    for given in ({}, stored, {"db": {"host": "other.invalid"}}):
        with pytest.raises(SettingError, match=r"^env_kwargs\.db\.password: a value is required"):
            secrets.check_secrets_given(stored, given)
    merged = secrets.merge_env_kwargs(stored, {"db": {"password": "new"}, "grid": {"height": 4}})
    assert merged == {"db": {"host": "db.invalid", "password": "new"}, "grid": {"height": 4}}
    secrets.check_secrets_given(stored, merged)
