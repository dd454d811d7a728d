"""The version that setup.py takes from git."""

import os
import runpy
import subprocess

import pytest
from packaging.version import Version


@pytest.fixture
def version(root):
    return runpy.run_path(root / "setup.py")["version"]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git(tmp_path, "init", "clone")
    commit(tmp_path / "clone")
    return tmp_path / "clone"


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def edit(clone):
    with open(clone / "file", "a") as file:
        file.write("line\n")


def commit(clone):
    edit(clone)
    git(clone, "add", "file")
    git(clone, "commit", "--message=edit")
    return git(clone, "rev-parse", "--short=12", "HEAD")


def test_versions_grow_through_commits_and_tags(version, clone):
    versions = ["0.1.0"]
    for tag in None, "v0.1.1", "v0.9.0", "v0.10.0":
        if tag:
            git(clone, "tag", "--annotate", "--message=release", tag)
            assert version(clone) == tag.removeprefix("v")
            versions.append(version(clone))
        for _ in range(3):
            last = commit(clone)
            versions.append(version(clone))
    assert versions[-1] == f"0.10.1.dev13+g{last}"
    parsed = [Version(text) for text in versions]
    assert parsed == sorted(set(parsed))
    assert [str(each) for each in parsed] == versions


def test_only_releases_in_the_history_count(version, clone):
    last = commit(clone)
    for tag in "nightly", "v2", "v1.0.0-rc1", "v1.0.0.1":
        git(clone, "tag", tag)
    commit(clone)
    git(clone, "tag", "v3.0.0")
    git(clone, "checkout", last)
    assert version(clone) == f"0.1.1.dev2+g{last}"


def test_a_dirty_tree_is_no_release(version, clone):
    last = commit(clone)
    (clone / "untracked").touch()
    assert version(clone) == f"0.1.1.dev2+g{last}"
    edit(clone)
    assert version(clone) == f"0.1.1.dev2+g{last}.dirty"
    git(clone, "tag", "v0.2.0")
    assert version(clone) == f"0.2.0+g{last}.dirty"


def test_a_shallow_clone_names_its_commit_or_its_tag(version, clone, tmp_path):
    commit(clone)
    git(clone, "tag", "v0.2.0")
    last = commit(clone)
    git(tmp_path, "clone", "--depth=1", clone.as_uri(), "tip")
    git(tmp_path, "clone", "--depth=1", "--branch=v0.2.0", clone.as_uri(), "release")
    assert version(tmp_path / "tip") == f"0.1.1.dev0+g{last}"
    assert version(tmp_path / "release") == "0.2.0"


def test_a_tree_inside_another_repository_has_no_history(version, clone):
    (clone / "vendored").mkdir()
    assert version(clone / "vendored") == "0.1.1.dev0+unknown"


def test_git_need_not_be_installed(version, clone, monkeypatch):
    monkeypatch.setenv("PATH", str(clone))
    assert version(clone) == "0.1.1.dev0+unknown"
