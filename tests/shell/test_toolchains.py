"""Package managers in a confined shell. Each fetches from files that the test made, never from a network."""

import os
import sys
from pathlib import Path

import pytest

from tests.shell.test_commands import run
from tests.shell.test_confinement import GIT, PYTHON, needs
from tests.support.processes import needs_landlock

pytestmark = needs_landlock

RUSTUP_HOME = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))

WHEEL = """mkdir -p w/tiny-1.dist-info && cd w && echo 'ANSWER = 42' > tiny.py && : > tiny-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n' > tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' > tiny-1.dist-info/WHEEL
"""
WORK = {
    "pip": f"""{PYTHON} -m venv env && ({WHEEL} {PYTHON} -m zipfile -c ../tiny-1-py3-none-any.whl *)
        env/bin/pip install -q --no-index tiny-1-py3-none-any.whl &&
        env/bin/python -c 'import tiny; print(tiny.ANSWER)'""",
    # Not a fork server, whose socket's path would be too long in the test's temporary folder.
    "pytest": f"""echo 'def test(tmp_path): (tmp_path / "x").touch()' > test_it.py
        {PYTHON} -m pytest -q &&
        {PYTHON} -c 'import multiprocessing as m; print(m.get_context("spawn").Pool(1).apply(abs, [-42]))'""",
    "npm": """mkdir tiny && echo '{"name": "tiny", "version": "1.0.0"}' > tiny/package.json
        echo 'console.log(42)' > tiny/index.js
        echo '{"scripts": {"test": "node -r tiny -e 0"}}' > package.json
        export npm_config_offline=true npm_config_update_notifier=false npm_config_audit=false
        npm pack ./tiny && npm install ./tiny-1.0.0.tgz && npm test""",
    "make": """printf '#include <stdio.h>\\nint main(void) { puts("42"); }\\n' > main.c
        make main && ./main""",
    "uv": f"""({WHEEL} echo 'def main(): print(ANSWER)' >> tiny.py
        printf '[console_scripts]\\ntiny = tiny:main\\n' > tiny-1.dist-info/entry_points.txt
        {PYTHON} -m zipfile -c ../tiny-1-py3-none-any.whl *)
        export UV_OFFLINE=1 UV_NO_INDEX=1 UV_FIND_LINKS=$PWD UV_PYTHON={PYTHON}
        uv venv && uv pip install --python .venv tiny && .venv/bin/tiny &&
        uv tool run -q tiny && ! uv tool install tiny 2>/dev/null""",
    "cargo": f"""cargo new -q --lib tiny && echo 'pub const ANSWER: u8 = 42;' > tiny/src/lib.rs
        (cd tiny && git add . && {GIT} commit -qm tiny)
        cargo new -q app && cd app && echo "tiny.git = 'file://$OLDPWD/tiny'" >> Cargo.toml
        echo 'fn main() {{ println!("{{}}", tiny::ANSWER); }}' > src/main.rs
        cargo run -q""",
    "go": f"""export GOPROXY=file://$PWD/proxy GOSUMDB=off GOTOOLCHAIN=local GOFLAGS=-modcacherw
        module=example.com/tiny && mkdir -p app $module@v1.0.0 proxy/$module/@v
        echo "module $module" | tee $module@v1.0.0/go.mod > proxy/$module/@v/v1.0.0.mod
        echo 'package tiny; const Answer = 42' > $module@v1.0.0/tiny.go
        echo '{{"Version": "v1.0.0"}}' > proxy/$module/@v/v1.0.0.info
        {PYTHON} -c 'import sys, zipfile as z\nwith z.ZipFile(sys.argv[1], "w") as file:
            for name in sys.argv[2:]: file.write(name)' proxy/$module/@v/v1.0.0.zip $module@v1.0.0/*
        cd app && go mod init app && go get $module@v1.0.0 &&
        echo 'package main; import "example.com/tiny"; func main() {{ println(tiny.Answer) }}' > main.go &&
        go run .""",
    "pnpm": """mkdir package && echo '{"name": "tiny", "version": "1.0.0"}' > package/package.json
        echo 'console.log(42)' > package/index.js && tar czf tiny.tgz package
        mkdir app && cd app && echo '{}' > package.json
        CI=1 pnpm add --offline ../tiny.tgz &&
        test -z "$(find ../.. -name .pnpm-store)" && node -r tiny -e 0""",
    "mvn": """mkdir -p repository/t/tiny/1 && tiny='<groupId>t</groupId><artifactId>tiny</artifactId>'
        start='<project><modelVersion>4.0.0</modelVersion>'
        echo "$start$tiny<version>1</version><packaging>pom</packaging>
            <properties><answer>42</answer></properties></project>" > repository/t/tiny/1/tiny-1.pom
        echo "$start<parent>$tiny<version>1</version></parent><artifactId>app</artifactId>
            <name>is \\${answer}</name><repositories><repository><id>central</id>
            <url>file://$PWD/repository</url></repository></repositories></project>" > pom.xml
        MAVEN_OPTS=-Duser.home=$HOME mvn -B validate | sed -n 's/.*Building is \\(..\\).*/\\1/p' """,
    "gradle": """mkdir -p src/main/java && touch settings.gradle && echo "apply plugin: 'java'" > build.gradle
        echo 'class A { public static void main(String[] a) { System.out.println(42); } }' \\
            > src/main/java/A.java
        export JAVA_TOOL_OPTIONS="-Duser.home=$HOME -Djava.io.tmpdir=$TMPDIR"
        gradle --offline --no-daemon -q classes && java -cp build/classes/java/main A""",
}
NEEDS = {"pip": [], "pytest": [], "make": ["make", "cc"], "cargo": ["cargo", "cc", "git"]}
FILLED = {
    "cargo": ".cargo/git/db",
    "go": "go/pkg/mod/example.com",
    "mvn": ".m2/repository/t",
    "gradle": ".gradle/caches",
    "uv": ".cache/uv",
    "npm": ".npm/_cacache",
    "pnpm": ".local/share/pnpm/store",
}


@pytest.mark.slow
@pytest.mark.parametrize("tool", [pytest.param(tool, marks=needs(*NEEDS.get(tool, [tool]))) for tool in WORK])
async def test_everyday_tools_work(open_confined, tmp_path, tool):
    if tool == "pip":
        pytest.importorskip("ensurepip")
    async with open_confined(env={"RUSTUP_HOME": RUSTUP_HOME}) as session:
        result = await run(session, WORK[tool])
    assert result.unwrap()["output"].endswith("42\n"), result.text
    if tool in FILLED:
        assert os.listdir(tmp_path / "home" / FILLED[tool])


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Puts files named like the package managers on `PATH`, in the folders where they usually are."""
    folders = [tmp_path / "home" / name for name in (".cargo/bin", "go/bin", ".local/share/pnpm")]
    for folder in folders:
        folder.mkdir(parents=True)
    for name in ("cargo", "go", "mvn", "gradle", "uv", "npm", "pnpm"):
        (folders[0] / name).touch(0o700)
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.defpath]))


async def writable(session, paths):
    script = (
        f'for path in {paths}; do mkdir -p "${{path%/*}}" && touch "$path" && echo "$path"; done 2>/dev/null'
    )
    return (await run(session, script, check=False)).output.split()


async def test_caches_are_writable_but_not_the_settings_and_programs_beside_them(open_confined, installed):
    caches = "~/{.cargo/registry,go/pkg/mod,.m2/repository,.gradle/caches,.npm,.local/share/pnpm/store}/x"
    others = """~/.cargo/{bin/x,config.toml,credentials.toml,env} ~/go/bin/x ~/.m2/settings.xml ~/.npmrc \\
        ~/.gradle/{init.d/x,init.gradle,gradle.properties} ~/.local/{bin,share/pnpm,share/uv/tools}/x"""
    async with open_confined() as session:
        assert len(await writable(session, caches)) == 6
        assert await writable(session, others) == []


async def test_caches_are_where_the_hosts_variables_put_them(open_confined, installed, tmp_path, monkeypatch):
    for name in ("CARGO_HOME", "GRADLE_USER_HOME", "UV_CACHE_DIR", "NVM_DIR", "JAVA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("GOPATH", f"{tmp_path}/first:{tmp_path}/second")
    monkeypatch.setenv("MAVEN_OPTS", f"-Dpassword=secret -Dmaven.repo.local={tmp_path}/maven")
    caches = (
        "{$CARGO_HOME/git,$GRADLE_USER_HOME/caches,$UV_CACHE_DIR,${GOPATH%:*}/pkg/mod,${MAVEN_OPTS#*=}}/x"
    )
    async with open_confined() as session:
        assert len(await writable(session, caches)) == 5
        assert await writable(session, "$CARGO_HOME/x $NVM_DIR/x ~/.cargo/registry/x") == []
        assert (await run(session, "echo $NVM_DIR $JAVA_HOME")).output.count(str(tmp_path)) == 2
        assert "secret" not in (await run(session, "env")).output


async def test_a_cache_that_holds_a_folder_on_path_is_replaced(open_confined, tmp_path, monkeypatch):
    (programs := tmp_path / "home/.cache/uv/archive/bin").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{programs}:{os.defpath}")
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path / "home"))
    async with open_confined() as session:
        assert await writable(session, f"{programs}/x ~/x") == []
        assert await writable(session, "$XDG_CACHE_HOME/x") != []


async def test_a_store_that_installed_programs_are_linked_to_is_replaced(open_confined, tmp_path):
    (tmp_path / "project/pnpm").touch(0o700)
    for folder in ("global", "store"):
        (tmp_path / "home/.local/share/pnpm" / folder).mkdir(parents=True)
    async with open_confined() as session:
        assert await writable(session, "~/.local/share/pnpm/store/x") == []
        assert await writable(session, "$pnpm_config_store_dir/x") != []


async def test_nothing_is_made_for_a_program_that_is_not_installed(open_confined, tmp_path, monkeypatch):
    (tmp_path / "outside/sh").symlink_to("/bin/sh")
    (tmp_path / "project/gradlew").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path / "outside"))
    async with open_confined():
        assert sorted(os.listdir(tmp_path / "home")) == [".cache", ".gradle", ".local"]


async def test_commands_with_a_home_of_their_own_share_no_cache(open_confined, installed, tmp_path):
    (tmp_path / "home/.cache").mkdir()
    async with open_confined(env={"HOME": str(tmp_path / "outside")}) as session:
        assert len(await writable(session, "~/{.cache,.cargo/registry}/x")) == 2
        assert await writable(session, "../home/{.cache,.cargo/registry}/x") == []


@pytest.mark.parametrize("cache", ["~/.cache/trio-tools/xdg_cache_home", "~/.cache/pip"])
async def test_a_link_left_in_a_cache_is_not_followed_once_that_is_replaced(
    open_confined, tmp_path, monkeypatch, cache
):
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path / "home/.cache/pip"))
    (tmp_path / "project/pip").touch(0o700)
    async with open_confined() as session:
        link = f"mkdir -p {cache} && rmdir {cache} && ln -s {tmp_path}/outside {cache}"
        (await run(session, link)).unwrap()
    monkeypatch.setenv("PATH", f"{tmp_path}/home/.cache/uv/archive/bin:{os.defpath}")
    async with open_confined() as session:
        assert await writable(session, "../outside/x") == []


@pytest.mark.parametrize(
    ("link", "target", "on_path"),
    [
        ("bin/tool", ".cache/tool/main", "bin"),
        ("bin/tool", ".npm/_npx/main", "bin"),
        (".cache/shells/1", "node", ".cache/shells/1"),
    ],
)
async def test_nor_can_a_program_on_path_be_changed_through_a_link(
    open_confined, installed, tmp_path, monkeypatch, link, target, on_path
):
    home = tmp_path / "home"
    for name in (link, target):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
    (home / target).touch()
    (home / link).symlink_to(home / target)
    monkeypatch.setenv("PATH", str(home / on_path), prepend=os.pathsep)
    async with open_confined() as session:
        await run(session, f"echo changed > ~/{link}; rm ~/{link}")
        assert await writable(session, "{${XDG_CACHE_HOME:-~/.cache},${npm_config_cache:-~/.npm}}/x") != []
    assert (home / link).read_text() == ""


async def test_nor_the_python_that_the_host_starts_its_helpers_with(open_confined, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "home/.cache/pipx/venv"))
    async with open_confined() as session:
        assert await writable(session, f"{sys.prefix}/x") == []
