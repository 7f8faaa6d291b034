"""Progress outside a notebook. tests/widgets/test_browser.py covers it inside one."""

import pytest

from knnkit.utils.progress import print_notice


@pytest.fixture(autouse=True)
def default_environment(monkeypatch):
    monkeypatch.delenv("KNNKIT_QUIET", raising=False)
    monkeypatch.delenv("JPY_PARENT_PID", raising=False)


def test_print_notice_prints_similar_messages_once(capsys):
    for column_count in range(990, 1020):
        print_notice(f"Selecting among {column_count:,} columns.")
    print_notice("Compiling.")

    assert capsys.readouterr().err == "Selecting among 990 columns.\nCompiling.\n"


@pytest.mark.parametrize("variable", ["KNNKIT_QUIET", "JPY_PARENT_PID"])
def test_print_notice_is_silent_if_disabled_or_in_child_of_kernel(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "1")

    print_notice("Compiling.")

    assert capsys.readouterr().err == ""
