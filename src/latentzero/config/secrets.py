"""Finding credentials in `env_kwargs`, and keeping them out of files, logs and error messages."""

import json
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from pydantic import BaseModel

from latentzero.core.errors import EnvError, LatentZeroError, RunError, SettingError

REDACTED = "<redacted>"
MIN_SECRET_LENGTH = 3  # A shorter string would match unrelated text.

# These two patterns are searched in a name that has been converted to snake_case.
SECRET_NAME = re.compile(
    r"pass_?(word|wd|phrase|code)|credential|authorization|mnemonic|seed_phrase|"
    r"(secret|token|cookie)(_|$)"
    r"|(^|_)(pass|pwd?|pin|o?auth|bearer|jwt|creds|secrets|cookies|sig|signature|webhook)$"
    r"|(api|access|secret|private|auth|app|account|client|consumer|licen[cs]e|session|signing|ssh"
    r"|subscription|encryption|master|service)_?(key|token)s?(_|$)"
)
PUBLIC_NAME = re.compile(
    r"_(file|path|dir|env|var|name|type|mode|length|len|size|count|dim|cost|reward|penalty|prob)$"
    r"|token_(budget|balance|price|limit|supply|amount|symbol)$|^(n|num|max|min)_token$"
    r"|(^|_)(bos|eos|pad|unk|mask|sep|cls|start|stop|end)_token"
    r"|(^|_)(obs|observation|state|image|pixel|goal|reward|action|info|mask|sort)_key$"
)
TRADED_TOKEN = re.compile(r"((base|quote)_)?token=[A-Z]{2,4}")  # a ticker symbol, such as ETH
# The group "secret" of each pattern matches a credential inside any string.
SECRET_VALUES = [
    re.compile(pattern)
    for pattern in (
        r"://[^\s:/@]*:(?!\d+[/?])(?P<secret>[^\s]+)@",  # a URL's password
        r"^\w+/(?P<secret>[^\s/@]+)@(?://)?[\w.-]+:\d+",  # Oracle's user/password@host:port
        r"https?://(?P<secret>[^\s:/@]+)@",  # a token as a URL's user
        r"(?:hooks\.slack\.com/services/|/api/webhooks/|/bot(?=\d+:))(?P<secret>[\w/:-]+)",
        r"\b(?:Bearer|Basic) (?P<secret>(?![a-z]+(?:\s|$))[\w.~+/=-]{8,})",
        r"\b(?P<secret>(?:sk-|[sr]k_(?:live|test)_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AIza)[\w-]{16,})",
        r"\b(?P<secret>hf_[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]+\.[\w-]+\.[\w-]+)",
        r"(?s)(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|$))",
    )
]
# A pair in a query, a connection string, a header, a command line or JSON text. Only the name is consumed,
# because the value may contain further pairs.
ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)(?=(?:["']?\s*=\s*|["']:\s*|:\s+|(?P<space>\s+))"""
    r"""(?:["'](?P<quoted>[^"']+)|(?P<bare>[^\s&;"']+)))"""
)


def to_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()


def _is_secret(name: str, value: Any) -> bool:
    """Return whether `name` marks `value` as a credential. Flags, floats and small integers never are."""
    if (
        value is None
        or value == ""
        or isinstance(value, float)
        or (isinstance(value, int) and abs(value) < 1000)
    ):
        return False
    snake_name = to_snake_case(name).strip("_0123456789")
    if PUBLIC_NAME.search(snake_name) or TRADED_TOKEN.fullmatch(f"{snake_name}={value}"):
        return False
    # Most other names that end in "key" select a dict entry, so their value decides.
    is_opaque = isinstance(value, str) and re.fullmatch(r"(?=.*\d)\S{8,}|\S{24,}", value)
    return bool(SECRET_NAME.search(snake_name) or (snake_name.split("_")[-1] == "key" and is_opaque))


def _redact_string(text: str, found_secrets: set[str]) -> str:
    spans = [match.span("secret") for pattern in SECRET_VALUES for match in pattern.finditer(text)]
    for match in ASSIGNMENT.finditer(text):
        name, group = match["name"], "quoted" if match["quoted"] else "bare"
        if (not match["space"] or name.startswith("--")) and _is_secret(name, match[group]):
            spans.append(match.span(group))
    parts, end = [], 0
    for start, stop in sorted(spans):
        found_secrets.add(text[start:stop])
        if start >= end:
            parts += [text[end:start], REDACTED]
        end = max(end, stop)
    return "".join(parts) + text[end:]


def _redact(value: Any, names: tuple[str, ...], found_secrets: set[str]) -> Any:
    """`names` are the keys that lead to `value`."""
    if isinstance(value, Mapping):
        return {key: _redact(item, (*names, str(key)), found_secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # An item can name the next one, as in ["--password", "x"] or ["Authorization", "x"].
        labels = [
            item if isinstance(item, str) and (item.startswith("-") or len(value) == 2) else ""
            for item in ["", *value]
        ]
        return [
            _redact(item, (*names, label), found_secrets) for label, item in zip(labels, value, strict=False)
        ]
    redacted_value = _redact_string(value, found_secrets) if isinstance(value, str) else value
    if any(_is_secret(name, value) for name in names):
        found_secrets.add(str(value))
        return REDACTED
    return redacted_value


def redact_secrets(value: Any) -> Any:
    """Return a copy of JSON data or of a string, with `REDACTED` in place of each credential."""
    return _redact(value, (), set())


def redact_config[Model: BaseModel](config: Model) -> Model:
    """Return `config` without the credentials in its `env_kwargs`. The same fields remain set."""
    env_kwargs = dict(config)["env_kwargs"]
    return config.model_copy(update={"env_kwargs": redact_secrets(env_kwargs)}) if env_kwargs else config


def redact_text(text: str, env_kwargs: Mapping[str, Any]) -> str:
    """Replace each credential of `env_kwargs` in `text`, also where it is escaped or URL-encoded."""
    _redact(env_kwargs, (), secrets := set[str]())
    encodings = (str, quote, quote_plus, unquote, lambda s: repr(s)[1:-1], lambda s: json.dumps(s)[1:-1])
    variants = {
        encode(secret) for secret in secrets if len(secret) >= MIN_SECRET_LENGTH for encode in encodings
    }
    for variant in sorted(variants, key=len, reverse=True):
        text = text.replace(variant, REDACTED)
    return text


@contextmanager
def redact_errors(env_kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Replace an exception whose traceback shows a credential. The new cause holds that text, redacted."""
    try:
        yield
    except Exception as error:
        text = "".join(traceback.format_exception(error))
        if (redacted_text := redact_text(text, env_kwargs)) == text:
            raise
        error_type = type(error) if type(error) in (SettingError, EnvError, RunError) else LatentZeroError
        shows_traceback = error.__cause__ or not isinstance(error, LatentZeroError)
        cause = Exception(f"\n{redacted_text}") if shows_traceback else None
        raise error_type(redact_text(str(error), env_kwargs)) from cause


def _list_missing_secrets(stored: Any, given: Any, path: str) -> list[str]:
    if isinstance(stored, Mapping):
        given = given if isinstance(given, Mapping) else {}
        return [
            name
            for key, item in stored.items()
            for name in _list_missing_secrets(item, given.get(key), f"{path}.{key}")
        ]
    return [path] if REDACTED in str(stored) and (given is None or REDACTED in str(given)) else []


def check_secrets_given(stored_kwargs: Mapping[str, Any], given_kwargs: Mapping[str, Any]) -> None:
    """Raise unless `given_kwargs` has a real value for each credential that `stored_kwargs` omits."""
    if names := _list_missing_secrets(stored_kwargs, given_kwargs, "env_kwargs"):
        raise SettingError(
            f"{', '.join(names)}: a value is required, because credentials are never stored. "
            "Pass it again in env_kwargs (--env-kwargs)."
        )


def merge_env_kwargs(stored_kwargs: Mapping[str, Any], given_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given_kwargs` over `stored_kwargs`. A nested dict is merged only if it lacks a credential."""
    merged_kwargs = {**stored_kwargs, **given_kwargs}
    for key, given in given_kwargs.items():
        stored = stored_kwargs.get(key)
        if isinstance(given, Mapping) and isinstance(stored, Mapping) and REDACTED in str(stored):
            merged_kwargs[key] = merge_env_kwargs(stored, given)
    return merged_kwargs
