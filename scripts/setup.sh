# Sourced by the other scripts: installs the project into .venv when needed, and puts it on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if ! cmp -s "$root/pyproject.toml" "$root/.venv/installed-from"; then
    echo "Installing into $root/.venv; the first time takes a few minutes." >&2
    "${PYTHON:-python3}" -m venv "$root/.venv"
    "$root/.venv/bin/python" -m pip install --quiet --editable "${root}[dev]" >&2
    cp "$root/pyproject.toml" "$root/.venv/installed-from"
fi
export PATH="$root/.venv/bin:$PATH"
