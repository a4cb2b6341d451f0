"""Keeps the credentials in a URI out of whatever is shown or stored.

A secret may have any name, so a URI keeps only what is known to be safe: its scheme, host, port and path, and the
options in `_SAFE_OPTIONS`. Its login is removed, and any other option's value becomes `MASK`.
"""

import re
from urllib.parse import quote_plus, unquote_plus

MASK = "***"

_SAFE_OPTIONS = re.compile(
    r"""host | hostaddr | port | server | database | dbname | dsn | driver | service | service_name | unix_socket
    | charset | client_encoding | application_name | target_session_attrs | options | passfile | read_default_file
    | (connect_|read_|write_|connection[ ])?timeout | keepalives(_idle|_interval|_count)?
    | ssl | ssl_?(mode|ca|cert|rootcert|crl|disabled|verify_cert|verify_identity|check_hostname) | sslkey | ssl_key
    | gssencmode | channel_binding | encrypt | trustservercertificate | trusted_connection | authentication
    | mode | uri | cache | check_same_thread""",
    re.IGNORECASE | re.VERBOSE,
)
"""Options of database drivers that say where and how to connect. `sslkey` and `passfile` are paths."""
_SAFE_VALUE = re.compile(r"\{[\w .-]*\}|[\w .,:/\\~()*-]*|-c ?search_path=[\w,]+")

_ADDRESS_IN_TEXT = re.compile(
    r"""
    (?P<lead> (?: (?P<whole>\A) | (?P<quote>['"]) ) (?:[\w.]+=)? )?
    (?P<address>
        (?: (?<![\w+.-]) [a-z][\w+.-]*://                      # a scheme,
          | (?<![\w.%+@/-]) (?!models:/) [\w.%+@-]+: (?=\S*@)  # or a login without one,
          | [?&;] (?=[\w.-]+=)                                 # or just the options
        )
        # It fills a text or a quotation that it begins, and may then hold spaces. Otherwise only braces may.
        (?(whole) .* | (?(quote) .*?(?=(?P=quote)(?:[\s,.:;)\]}]|$)) | (?:\{[^{}\n]*\}|\S)* ))
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_ADDRESS = re.compile(
    r"""
    (?P<scheme> [\w+.-]+:// )?
    (?: (?!/) (?P<login>.*?) @ )??  # As short as it can be, since a password and an option may both hold an @.
    (?P<place> (?: [\w.,\[\]-] | :(?=\d+(?![\w:@])) | :(?=[\da-f:]*\]) )* (?:/[^?;&#@]*)? (?=[?;&#][\w.-]+=)
             | /(?: (?![;&][\w.-]+=) [^?] )*
             | [^?;&@]* (?![^@]*@) )
    (?P<options> (?:[?;&#].*)? )""",
    re.IGNORECASE | re.VERBOSE,
)
_ODBC_OPTION = re.compile(r"(?:\{(?:[^}]|\}\})*\}|[^;])+")


def redact(text: str) -> str:
    """The text without the credentials of the URIs in it. It may be a URI, `KEY=URI`, or any message.

    Example:
        >>> redact("postgresql://ann:secret@db/mlflow?sslmode=require&passwd=secret")
        'postgresql://db/mlflow?sslmode=require&passwd=***'
    """
    return _ADDRESS_IN_TEXT.sub(lambda found: (found["lead"] or "") + _redact_address(found["address"]), text)


def without_secrets_of(uri: str, text: str) -> str:
    """The text without the words that `redact` takes out of `uri`, which a library's message may quote on their own."""

    def words(address: str) -> set[str]:
        return set(re.findall(r"\w+", f"{address} {unquote_plus(address)}"))

    secrets = words(uri) - words(redact(uri))
    return re.sub(r"\w+", lambda word: MASK if word[0] in secrets else word[0], text)


def _redact_address(address: str) -> str:
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        return MASK
    login, options = parts["login"] or "", parts["options"]
    # What looks like a login with a slash may be a host and a path with an @. The mask shows that the rest is unsure.
    start = (parts["scheme"] or "") + (f"{MASK}@" if "/" in login or login == MASK else "") + parts["place"]
    if options.startswith(";"):
        return start + _redact_odbc(options)
    return start + options[:1] + "&".join(map(_redact_option, options[1:].split("&")))


def _redact_option(option: str) -> str:
    """Takes one `NAME=VALUE` of a URI's query or of an ODBC connection string."""
    name, equals, value = option.partition("=")
    if not equals or not re.fullmatch(r"[\w. -]+", name):
        return option and MASK
    plain = unquote_plus(value)
    if name == "odbc_connect":
        redacted = _redact_odbc(plain)
        return option if redacted == plain else f"{name}={quote_plus(redacted, safe='*')}"
    is_safe = _SAFE_OPTIONS.fullmatch(name.strip()) and _SAFE_VALUE.fullmatch(plain)
    return option if is_safe else f"{name}={MASK}"


def _redact_odbc(connection: str) -> str:
    return _ODBC_OPTION.sub(lambda found: _redact_option(found[0]), connection)
