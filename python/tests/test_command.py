import pytest

import distattr
from distattr import _command


def test_a_command_that_is_killed_is_no_bad_input(tmp_path, monkeypatch):
    script = tmp_path / "distattrd"
    script.write_text("#!/bin/sh\nkill -9 $$\n")
    script.chmod(0o700)
    monkeypatch.setenv("DISTATTRD", str(script))
    with pytest.raises(distattr.Error, match="ended by signal 9") as raised:
        _command.parse_plan(b"mesh: tp=2")
    assert not isinstance(raised.value, distattr.InvalidArgument)
