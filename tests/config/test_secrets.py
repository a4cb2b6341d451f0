import shlex
from urllib.parse import quote_plus

import pytest

from hpo.config.secrets import redact, without_secrets_of

ODBC = "mssql+pyodbc:///?odbc_connect="
SERVER = "DRIVER={ODBC Driver 18 for SQL Server};SERVER=tcp:db,1433"
REDACTED = {
    "https://ann:hunter2@host:5000/mlflow": "https://host:5000/mlflow",
    "https://hunter2@host": "https://host",
    "https://ann@example.com:hun@ter2@host": "https://host",
    "https://ann:hun?t=er'2#@host": "https://host",
    "https://ann:hun/ter2@host": "https://***@host",
    "postgresql://ann:hunter2@[::1]:5432/db?pass=hun@ter2": "postgresql://[::1]:5432/db?pass=***",
    "postgresql://ann:hun ter2@db/mlflow?sslmode=require": "postgresql://db/mlflow?sslmode=require",
    "mysql://db:3306/mlflow?passwd=hunter2&charset=utf8": "mysql://db:3306/mlflow?passwd=***&charset=utf8",
    "mysql://db/mlflow?auth=hun@ter2": "mysql://db/mlflow?auth=***",
    "https://host/?sig=hun&ter2": "https://host/?sig=***&***",
    "https://host/?hunter2": "https://host/?***",
    "https://host/#access_token=hunter2": "https://host/#access_token=***",
    "mssql://db?driver=x;PWD=hunter2": "mssql://db?driver=***",
    "mssql://db;Database=mlflow;PWD={hun;t=er2}": "mssql://db;Database=mlflow;PWD=***",
    ODBC + quote_plus(SERVER + ";PWD={hun;t=}}er2}"): ODBC + quote_plus(SERVER) + "%3BPWD%3D***",
    ODBC + SERVER + ";PWD=hunter2": ODBC + quote_plus(SERVER) + "%3BPWD%3D***",
    "ann:hunter2@host:5000": "host:5000",
    "host/api?passwd=hunter2": "host/api?passwd=***",
}


@pytest.mark.parametrize(("uri", "expected"), REDACTED.items())
def test_a_uri_loses_its_secrets_alone_and_inside_any_text(uri, expected):
    assert redact(uri) == redact(expected) == expected
    assert redact(f"tracking.uri={uri}") == f"tracking.uri={expected}"
    texts = [f"cannot reach {uri!r}, so stop", shlex.join(["hpo", "--set", f"tracking.uri={uri}", "so", "stop"])]
    if "hun ter2" not in uri:
        texts.append(f"Error: {uri} is down, so stop")
    for text in map(redact, texts):
        assert ("hun" in text, "er2" in text, text.endswith(" so stop")) == (False, False, True), text


@pytest.mark.parametrize(
    "text",
    [
        "sqlite:////home/ann@example.com/R&D; my runs/mlflow.db?timeout=30",
        "postgresql://db:5432/mlflow?sslmode=verify-full&sslrootcert=/etc/ca.pem&options=-csearch_path%3Dmlflow",
        "mssql+pyodbc://db/mlflow?driver=ODBC+Driver+18+for+SQL+Server&TrustServerCertificate=yes",
        ODBC + quote_plus(SERVER + ";Trusted_Connection=yes"),
        "databricks://profile:prefix",
        "http://127.0.0.1:5000/#/experiments/1/runs/abc",
        "models:/garments@best",
        "parameters.model=hf/facebook/dinov2-small@main",
        "train=train.py:train_model",
        "parameters.lr={min: 1e-3, max: 1}",
        "ValueError: is it ann@example.com? Write a=b; or c=d.",
    ],
)
def test_what_holds_no_secret_stays_as_it_is(text):
    assert redact(text) == text


def test_a_secret_that_a_message_quotes_on_its_own_is_masked():
    uri = "mysql://ann:p%40ss@db/mlflow?passwd=hunter2"
    assert without_secrets_of(uri, "db refused 'hunter2' and p@ss") == "db refused '***' and ***@***"
