# What the steps of CI share. Source it: it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Tools and downloads, kept between runs.
tools="${XDG_CACHE_HOME:-$HOME/.cache}/kvern-ci"
python="$tools/venv/bin/python"
mkdir -p "$tools"

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }
fail() { echo "$1" >&2; exit 1; }

apt_install() {
    local package missing=() as_root=()
    for package in "$@"; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>&1) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || as_root=(sudo)
    # Steps can run side by side, and `apt-get update` does not wait for its lock.
    flock "$tools/apt.lock" "${as_root[@]}" apt-get update -qq
    flock "$tools/apt.lock" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=600 "${missing[@]}"
}

pip_install() {
    if [[ ! -x $python ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        python3 -m venv "$tools/venv"
    fi
    "$python" -m pip install --quiet --disable-pip-version-check "$@"
}
