"""The hosts that `--allow-registries` allows.

Hosts to which data can be uploaded for anybody to retrieve (github.com, storage.googleapis.com,
S3) are excluded, even if a package manager downloads from them.
"""

REGISTRIES = {
    "Python": ("pypi.org", "files.pythonhosted.org", "conda.anaconda.org", "repo.anaconda.com"),
    "JavaScript": (
        "registry.npmjs.org",
        "registry.yarnpkg.com",
        "repo.yarnpkg.com",
        "nodejs.org",
        "jsr.io",
        "npm.jsr.io",
    ),
    "Rust": ("crates.io", "index.crates.io", "static.crates.io", "static.rust-lang.org"),
    "Go": ("proxy.golang.org", "sum.golang.org"),
    "JVM": (
        "repo.maven.apache.org",
        "repo1.maven.org",
        "plugins.gradle.org",
        "plugins-artifacts.gradle.org",
        "services.gradle.org",
    ),
    "Ruby": ("rubygems.org", "index.rubygems.org"),
    ".NET": ("api.nuget.org",),
    "PHP": ("repo.packagist.org",),
    "Elixir": ("repo.hex.pm", "builds.hex.pm"),
    "Browsers": (
        "cdn.playwright.dev",
        "playwright.download.prss.microsoft.com",
        "download.cypress.io",
        "cdn.cypress.io",
    ),
}
