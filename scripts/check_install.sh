#!/usr/bin/env bash
# Installs the project as a user would, into a new environment outside the checkout, and tunes from there.
# Usage: check_install.sh PYTHON [git]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
home="$scratch/un été"
mkdir "$home"

"$1" -m venv "$home/venv"
pip=("$home/venv/bin/python" -m pip --disable-pip-version-check --quiet)
if [ "${2:-}" = git ]; then
    "${pip[@]}" install "git+file://${root// /%20}"
else
    "${pip[@]}" wheel --no-deps --wheel-dir "$scratch" "$root"
    "${pip[@]}" install "$scratch"/workbench-*.whl
fi

cd "$home"
unset PYTHONPATH
export PATH="$home/venv/bin:$PATH" XDG_CACHE_HOME="$home/cache" CUDA_VISIBLE_DEVICES=
workbench --version
workbench list | grep claude-opus
workbench tune attention --effort quick --rounds 2 --jobs 2
grep -l "The best kernel so far" results/*/rounds/001/prompt.md
workbench report latest
workbench export latest --out dist/attention
workbench tune softmax --language cuda --effort quick --rounds 0
cp "$root/tests/fixtures/models/decoder.py" .
workbench optimize decoder.py --package fast --effort quick --install -- 1
python -c "import fast; print(fast.apply)"
