"""Where the usual toolchains keep their files: the variables that children inherit, and the caches.

In a template, `{NAME}` is that variable or, if it is unset, its default.
"""

# Variables that place a cache, with their defaults. Each default uses only those above it.
LOCATIONS = {
    "XDG_CACHE_HOME": "{HOME}/.cache",
    "XDG_DATA_HOME": "{HOME}/.local/share",
    "PIP_CACHE_DIR": "{XDG_CACHE_HOME}/pip",
    "POETRY_CACHE_DIR": "{XDG_CACHE_HOME}/pypoetry",
    "UV_CACHE_DIR": "{XDG_CACHE_HOME}/uv",
    "CARGO_HOME": "{HOME}/.cargo",
    "GOPATH": "{HOME}/go",
    "GOMODCACHE": "{GOPATH}/pkg/mod",
    "GOCACHE": "{XDG_CACHE_HOME}/go-build",
    "MAVEN_USER_HOME": "{HOME}/.m2",
    "GRADLE_USER_HOME": "{HOME}/.gradle",
    "NPM_CONFIG_CACHE": "{HOME}/.npm",
    "npm_config_cache": "{NPM_CONFIG_CACHE}",
    "COREPACK_HOME": "{XDG_CACHE_HOME}/node/corepack",
    "PNPM_HOME": "{XDG_DATA_HOME}/pnpm",
    "npm_config_store_dir": "{PNPM_HOME}/store",
    "pnpm_config_store_dir": "{npm_config_store_dir}",
    "YARN_CACHE_FOLDER": "{HOME}/.yarn/berry/cache",
}

# Variables that find or choose a toolchain. Not those for options or registries, which often hold secrets.
SELECTORS = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_ROOT", "PYENV_VERSION", "UV_PYTHON_INSTALL_DIR"),
    *("RUSTUP_HOME", "RUSTUP_TOOLCHAIN"),
    *("GOROOT", "GOBIN", "GOENV", "GOTOOLCHAIN", "GOPRIVATE", "GONOPROXY", "GONOSUMDB"),
    *("JAVA_HOME", "MAVEN_HOME", "M2_HOME", "GRADLE_HOME", "SDKMAN_DIR", "ANDROID_HOME"),
    *("NVM_DIR", "NVM_BIN", "FNM_DIR", "VOLTA_HOME", "BUN_INSTALL"),
    *("RBENV_ROOT", "RBENV_VERSION", "GEM_HOME", "GEM_PATH", "DOTNET_ROOT"),
    *("ASDF_DIR", "ASDF_DATA_DIR", "MISE_DATA_DIR"),
)

# What a confined command may write, by the programs that use it. Never settings, credentials or installed
# programs, which often lie beside these. A final slash marks a folder; a file is never made.
CACHES = {
    ("sh",): ("{XDG_CACHE_HOME}/",),
    ("pip", "pip3"): ("{PIP_CACHE_DIR}/",),
    ("poetry",): ("{POETRY_CACHE_DIR}/",),
    ("uv",): ("{UV_CACHE_DIR}/",),
    ("cargo",): (
        "{CARGO_HOME}/registry/",
        "{CARGO_HOME}/git/",
        "{CARGO_HOME}/.package-cache",
        "{CARGO_HOME}/.package-cache-mutate",
    ),
    ("go",): ("{GOMODCACHE}/", "{GOPATH}/pkg/sumdb/", "{GOCACHE}/"),
    ("mvn", "mvnw"): ("{HOME}/.m2/repository/", "{MAVEN_USER_HOME}/wrapper/"),
    ("gradle", "gradlew"): (
        "{GRADLE_USER_HOME}/caches/",
        "{GRADLE_USER_HOME}/wrapper/",
        "{GRADLE_USER_HOME}/daemon/",
        "{GRADLE_USER_HOME}/native/",
        "{GRADLE_USER_HOME}/notifications/",
        "{GRADLE_USER_HOME}/workers/",
        "{GRADLE_USER_HOME}/.tmp/",
    ),
    ("npm",): ("{npm_config_cache}/",),
    ("corepack",): ("{COREPACK_HOME}/",),
    ("pnpm",): ("{pnpm_config_store_dir}/",),
    ("yarn",): ("{YARN_CACHE_FOLDER}/", "{HOME}/.yarn/berry/metadata/", "{HOME}/.yarn/berry/index/"),
}

# Installed programs are hard links into these caches, so each is withheld once its folder of them exists.
HARD_LINKED = {"pnpm_config_store_dir": "{PNPM_HOME}/global"}

# Set for a confined command, to keep a program from writing among installed programs.
OVERRIDES = {
    # `uvx` locks the folder of installed tools, even to run one from its cache.
    ("uv",): {"UV_TOOL_DIR": "{XDG_CACHE_HOME}/trio-tools/uv-tools"},
    # Unless its store is named, pnpm tries a write in `PNPM_HOME`, and on failing makes a store elsewhere.
    ("pnpm",): {
        "pnpm_config_store_dir": "{pnpm_config_store_dir}",
        "npm_config_store_dir": "{pnpm_config_store_dir}",  # up to version 10
    },
}
