#!/bin/sh
# Installs or upgrades p2pd as a service, from this checkout. Running it again changes nothing.
#   install.sh [--root DIR]              --root stages everything under DIR, and touches nothing else
#   install.sh --light [--root DIR]      without PyTorch, for a node that only relays
#   install.sh --with TRACKER            adds the client of wandb, mlflow or tensorboard; repeatable
#   install.sh --rollback [--root DIR]   goes back to the release that was installed before
#   install.sh --remove [--root DIR]     keeps the homes, the model cache and the user
# Set PYTHON to choose the interpreter.
set -eu
umask 022

checkout=$(cd "$(dirname "$0")/.." && pwd)
root="" remove="" rollback="" kind=--own what="p2pd and PyTorch" data=" --data PATH" clients=""

fail() {
    echo "error: $*" >&2
    exit 2
}

while [ $# -gt 0 ]; do
    case $1 in
    --light) kind=--light what=p2pd data="" ;;
    --with)
        case ${2:-} in
        wandb | tensorboard) clients="$clients $2" ;;
        mlflow) clients="$clients mlflow-skinny" ;;
        *) fail "--with needs wandb, mlflow or tensorboard." ;;
        esac
        shift
        ;;
    --remove) remove=yes ;;
    --rollback) rollback=yes ;;
    --root)
        [ -n "${2:-}" ] || fail "--root needs a folder."
        root=$(realpath -m "$2") && shift
        ;;
    -h | --help) sed -n '2,8s/^# //p' "$0" && exit 0 ;;
    *) fail "Unknown option $1. See $0 --help." ;;
    esac
    shift
done
[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "This needs root. Run it with sudo."
command -v systemd-sysusers >/dev/null || fail "This needs systemd. Without it, use \`make install\` and \`p2pd run\`."

current=$root/opt/p2pd
releases=$root/opt/p2pd-releases
units=$root/etc/systemd/system
link=$root/usr/local/bin/p2pd

service() {
    if [ -z "$root" ] && [ -d /run/systemd/system ]; then systemctl "$@"; fi
}

if [ -n "$remove" ]; then
    service stop 'p2pd.service*' 'p2pd@*.service'
    rm -rf "$current" "$releases"
    rm -f "$link" "$units/p2pd.service" "$units/p2pd@.service" "$root/etc/sysusers.d/p2pd.conf" \
        "$units"/*.wants/p2pd.service "$units"/*.wants/p2pd@*.service
    service daemon-reload
    echo "Removed p2pd. Its data stays in $root/var/lib/p2pd* and $root/var/cache/p2pd*."
    exit 0
fi

# One rename moves the service from one release to another.
activate() {
    [ ! -L "$current" ] || ln -sfn "$(basename "$(readlink "$current")")" "$releases/previous"
    ln -sfn "p2pd-releases/$1" "$current.new"
    mv -T "$current.new" "$current"
    install -m 644 "$releases/$1/p2pd.service" "$releases/$1/p2pd@.service" "$units"
    service daemon-reload
    service try-restart 'p2pd.service*' 'p2pd@*.service'
}

if [ -n "$rollback" ]; then
    [ -d "$releases/previous" ] || fail "There is no earlier release to go back to."
    activate "$(readlink "$releases/previous")"
    echo "Went back to the release before. The same command goes forward again."
    exit 0
fi

# The system's Python comes first, since the service cannot run one from a private home folder.
python=$(PREFERRED_PYTHON=/usr/bin/python3 "$checkout/scripts/prerequisites.sh" build)
case $("$python" -c 'import sys; print(sys.base_prefix)') in
/root/* | /home/*) [ -n "$root" ] || fail "The service could not read $python. Set PYTHON to a system-wide one." ;;
esac

# pip builds in the source folder, and root must leave nothing in somebody's checkout.
copy=$(mktemp -d)
unfinished=""
trap 'rm -rf "$copy" ${unfinished:+"$unfinished"}' EXIT
(cd "$checkout" && tar -c --exclude=__pycache__ --exclude='*.so' p2pd pyproject.toml setup.py README.md LICENSE) | tar -x -C "$copy"
torch=$("$python" "$checkout/scripts/environment.py" --build)
name=$(cd "$copy" && {
    if [ $kind = --light ]; then echo "light$clients"; else echo "$torch$clients"; fi
    find . -type f | sort | xargs cat "$checkout/requirements.lock" "$checkout"/deploy/*.service
} | sha256sum | cut -c1-16)

mkdir -p "$units" "$releases" "$root/etc/sysusers.d" "$(dirname "$link")" "$root/var/lib"
{
    printf 'u p2pd - "p2pd training node" /var/lib/p2pd\n'
    for group in render video; do # some systems let only these open a GPU
        if grep -qs "^$group:" "$root/etc/group"; then echo "m p2pd $group"; fi
    done
} >"$root/etc/sysusers.d/p2pd.conf"
if [ "$(id -u)" = 0 ]; then
    systemd-sysusers --root="${root:-/}" "$root/etc/sysusers.d/p2pd.conf"
    owner=$( (cat "$root/etc/passwd" && getent passwd p2pd) | awk -F: '$1 == "p2pd" { print $3 ":" $4; exit }')
    [ -d "$root/var/lib/p2pd" ] || install -d -m 750 -o "${owner%:*}" -g "${owner#*:}" "$root/var/lib/p2pd"
fi
ln -sfn /opt/p2pd/bin/p2pd "$link"

if [ "$(readlink "$current")" = "p2pd-releases/$name" ]; then
    install -m 644 "$current/p2pd.service" "$current/p2pd@.service" "$units"
    echo "p2pd is up to date."
    exit 0
fi
if [ ! -f "$releases/$name/p2pd.service" ]; then
    echo "Installing $what into $releases/$name. This takes a few minutes."
    unfinished=$releases/$name
    rm -rf "$unfinished"
    "$python" "$checkout/scripts/environment.py" $kind "$unfinished" "$copy" || fail "Nothing was upgraded."
    for client in $clients; do
        "$unfinished/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts \
            -c "$checkout/requirements.lock" "$client" || fail "Nothing was upgraded."
    done
    cp "$checkout/deploy/p2pd@.service" "$checkout/deploy/p2pd.service" "$unfinished"
    unfinished=""
fi
if [ -d "$current" ] && [ ! -L "$current" ]; then # release 0.1.0 was installed in place, and still runs as /opt/p2pd
    cp "$units/p2pd.service" "$units/p2pd@.service" "$current"
    mv -T "$current" "$releases/first"
    ln -s p2pd-releases/first "$current"
fi
activate "$name"
for release in "$releases"/*; do
    case $(basename "$release") in
    "$name" | previous | "$(readlink "$releases/previous")") ;;
    *) rm -rf "$release" ;;
    esac
done
echo "Installed. Next: \`sudo p2pd join TOKEN$data\` (or \`init\`), then \`sudo systemctl enable --now p2pd\`."
