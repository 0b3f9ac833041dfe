import subprocess

from support.program import PROGRAM, ROOT


def output_of(*words):
    return subprocess.check_output(words, text=True)


def test_the_example_builds_against_the_installed_copy(kbit, tiny, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    output_of("cmake", "--install", PROGRAM.parents[1], "--prefix", prefix)
    output_of("cmake", "-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build)
    assert (
        output_of(build / "ask", tiny, "Hi") == kbit("run", tiny, "Hi", "--max-tokens", 100).stdout
    )
    assert output_of(prefix / "bin/kbit", "--version") == kbit("--version").stdout
    assert (prefix / "share/bash-completion/completions/kbit").stat().st_size > 0

    # The public headers need no others but the standard library's.
    for header in (prefix / "include/kbit").iterdir():
        included = [
            line.split()[1]
            for line in header.read_text().splitlines()
            if line.startswith("#include")
        ]
        assert all(name.startswith('"kbit/') or not {".", "/"} & set(name) for name in included)


def test_missing_packages_are_named_with_their_command(tmp_path):
    nowhere = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    result = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path, *nowhere], capture_output=True, text=True
    )
    assert result.returncode != 0
    assert "sudo apt-get install libboost1.81-dev libcurl4-openssl-dev" in result.stderr
