#!/bin/sh
# Installs or upgrades p2pd as a service, from this checkout. Running it again changes nothing.
#   install.sh [--root DIR]            --root stages everything under DIR, and touches nothing else
#   install.sh --remove [--root DIR]   keeps the homes, the model cache and the user
# Set PYTHON to choose the interpreter.
set -eu
umask 022

checkout=$(cd "$(dirname "$0")/.." && pwd)
root="" remove=""

fail() {
    echo "error: $*" >&2
    exit 2
}

while [ $# -gt 0 ]; do
    case $1 in
    --remove) remove=yes ;;
    --root)
        [ -n "${2:-}" ] || fail "--root needs a folder."
        root=$(realpath -m "$2") && shift
        ;;
    -h | --help) sed -n '2,5s/^# //p' "$0" && exit 0 ;;
    *) fail "Unknown option $1. See $0 --help." ;;
    esac
    shift
done
[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "This needs root. Run it with sudo."
command -v systemd-sysusers >/dev/null || fail "This needs systemd. Without it, use \`make install\` and \`p2pd run\`."

venv=$root/opt/p2pd
units=$root/etc/systemd/system
link=$root/usr/local/bin/p2pd

service() {
    if [ -z "$root" ] && [ -d /run/systemd/system ]; then systemctl "$@"; fi
}

if [ -n "$remove" ]; then
    service stop 'p2pd.service*' 'p2pd@*.service'
    rm -rf "$venv"
    rm -f "$link" "$units/p2pd.service" "$units/p2pd@.service" "$root/etc/sysusers.d/p2pd.conf" \
        "$units"/*.wants/p2pd.service "$units"/*.wants/p2pd@*.service
    service daemon-reload
    echo "Removed p2pd. Its data stays in $root/var/lib/p2pd* and $root/var/cache/p2pd*."
    exit 0
fi

# The system's Python comes first, since the service cannot run one from a private home folder.
python=$(PYTHON="${PYTHON:-} /usr/bin/python3" "$checkout/scripts/prerequisites.sh" build)
case $("$python" -c 'import sys; print(sys.base_prefix)') in
/root/* | /home/*) [ -n "$root" ] || fail "The service could not read $python. Set PYTHON to a system-wide 3.11+." ;;
esac

# pip builds in the source folder, and root must leave nothing in somebody's checkout.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
(cd "$checkout" && tar -c --exclude=__pycache__ --exclude='*.so' p2pd pyproject.toml setup.py README.md LICENSE) | tar -x -C "$copy"
contents=$(cd "$copy" && find . -type f | sort | xargs cat "$checkout/requirements.lock" "$checkout"/deploy/*.service | sha256sum)

mkdir -p "$units" "$root/etc/sysusers.d" "$(dirname "$link")" "$root/var/lib"
printf 'u p2pd - "p2pd training node" /var/lib/p2pd\n' >"$root/etc/sysusers.d/p2pd.conf"
if [ "$(id -u)" = 0 ]; then
    systemd-sysusers --root="${root:-/}" "$root/etc/sysusers.d/p2pd.conf"
    owner=$( (cat "$root/etc/passwd" && getent passwd p2pd) | awk -F: '$1 == "p2pd" { print $3 ":" $4; exit }')
    [ -d "$root/var/lib/p2pd" ] || install -d -m 750 -o "${owner%:*}" -g "${owner#*:}" "$root/var/lib/p2pd"
fi
install -m 644 "$checkout/deploy/p2pd.service" "$checkout/deploy/p2pd@.service" "$units"
ln -sfn /opt/p2pd/bin/p2pd "$link"

if [ "$(cat "$venv/installed" 2>/dev/null)" = "$contents" ]; then
    echo "p2pd is up to date."
    exit 0
fi
echo "Installing p2pd and PyTorch into $venv. This takes a few minutes."
"$python" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check -c "$checkout/requirements.lock" "$copy"
echo "$contents" >"$venv/installed"
service daemon-reload
service try-restart 'p2pd.service*' 'p2pd@*.service'
echo "Installed. Next: \`sudo p2pd join TOKEN --data PATH\` (or \`init\`), then \`sudo systemctl enable --now p2pd\`."
