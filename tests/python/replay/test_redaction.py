import pytest

from viceroy.replay._format.redaction import Secrets, names_a_secret


@pytest.mark.parametrize("name", ["MYSQL_PWD", "AUTHORIZATION", "API_KEYS", "ACCESS_TOKENS"])
def test_a_secrets_name_is_known(name):
    assert names_a_secret(name)


@pytest.mark.parametrize("name", ["PWD", "OLDPWD", "MAX_TOKENS", "TOKENIZERS_PARALLELISM", "PATH"])
def test_an_ordinary_name_is_not_taken_for_one(name):
    assert not names_a_secret(name)


def test_a_secret_that_holds_another_is_hidden_whole():
    secrets = Secrets()
    for number in range(20):
        password = f"hunter-{number:02}"
        url = f"postgres://me:{password}@db"
        secrets.admit("PASSWORD", password)
        assert secrets.admit("DATABASE", url) == secrets.scrub_text(url) == "*" * len(url)
