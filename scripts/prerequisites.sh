#!/bin/sh
# Checks for what pip cannot install. Installs it when that needs no password, or else prints the command.
#   prerequisites.sh build   Python 3.11 to 3.13, a C compiler and headers; prints the Python to use
#   prerequisites.sh test    the tools and servers of the network's tests; starts no service
set -eu

# libp2p needs a release of coincurve that cannot be installed on Python 3.14.
works() {
    "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null
}

find_python() {
    for candidate in ${PYTHON:-} ${PREFERRED_PYTHON:-} python3 python3.13 python3.12 python3.11; do
        if works "$candidate"; then
            command -v "$candidate"
            return
        fi
    done
}

compiles() {
    printf '#include <%s>\n' "$1" | ${CC:-cc} -fsyntax-only -I"${2:-.}" -x c - 2>/dev/null
}

lacks() { # what it is, then its Debian and Fedora packages
    missing="$missing${missing:+, }$1" apt="$apt $2" dnf="$dnf $3"
}

check_build() {
    if [ -n "${PYTHON:-}" ] && ! works "$PYTHON"; then
        found=$("$PYTHON" --version 2>/dev/null) || found="no Python"
        echo "error: $PYTHON is $found, and p2pd needs 3.11, 3.12 or 3.13. Set PYTHON to one of those." >&2
        exit 1
    fi
    python=$(find_python)
    if [ -z "$python" ]; then
        lacks "Python 3.11, 3.12 or 3.13" "python3.11 python3.11-venv python3.11-dev" "python3.11 python3.11-devel"
    else
        name=$("$python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
        include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
        "$python" -c 'import ensurepip' 2>/dev/null || lacks "Python's venv module" "$name-venv" "python3-pip"
        [ -f "$include/Python.h" ] || lacks "Python's headers" "$name-dev" "$name-devel"
    fi
    compiles stdio.h || lacks "a C compiler" "gcc libc6-dev" "gcc"
    # libp2p depends on fastecdsa, which has no Linux wheel.
    compiles gmp.h || lacks "the GMP headers" "libgmp-dev" "gmp-devel"
}

# Debian starts a server that it installs, at once and at every boot. So these are only unpacked, which needs no root.
unpack_servers() {
    servers=$(cd "$(dirname "$0")/.." && pwd)/build/servers
    PATH=$PATH:/usr/sbin:/sbin:$servers/usr/sbin:$servers/usr/bin
    command -v apt-get >/dev/null || return 0
    packages=""
    command -v nginx >/dev/null || packages="nginx nginx-light" # which of them has the program depends on the release
    command -v tinyproxy >/dev/null || packages="$packages tinyproxy-bin"
    command -v microsocks >/dev/null || packages="$packages microsocks"
    [ -n "$packages" ] || return 0
    scratch=$(mktemp -d)
    mkdir -p "$scratch/lists/partial" "$servers"
    apart="-qq -o Dir::State::Lists=$scratch/lists -o Dir::Cache=$scratch -o APT::Sandbox::User=$(id -un)"
    # shellcheck disable=SC2086 # both are lists of words
    if (cd "$scratch" && apt-get $apart update && apt-get $apart download $packages) >&2; then
        for package in "$scratch"/*.deb; do dpkg-deb --extract "$package" "$servers"; done
    else
        echo "Could not fetch $packages. The tests that need them will be skipped." >&2
    fi
    rm -rf "$scratch"
}

check_test() {
    command -v ip >/dev/null || lacks "ip" "iproute2" "iproute"
    command -v nft >/dev/null || lacks "nft" "nftables" "nftables"
    command -v tc >/dev/null || lacks "tc" "iproute2" "iproute-tc"
    command -v vde_switch >/dev/null || lacks "vde_switch" "vde-switch" "vde2"
    command -v wirefilter >/dev/null || lacks "wirefilter" "vde-wirefilter" "vde2"
    command -v bindfs >/dev/null || lacks "bindfs" "bindfs" "bindfs"
    if ! command -v apt-get >/dev/null; then # Fedora starts none of them
        for server in nginx tinyproxy microsocks; do
            command -v "$server" >/dev/null || lacks "$server" "" "$server"
        done
    fi
    find /usr/lib /usr/lib64 /usr/local/lib -maxdepth 3 -name libfaketime.so.1 2>/dev/null | grep -q . ||
        lacks "libfaketime" "libfaketime" "libfaketime"
}

check() {
    missing="" apt="" dnf=""
    "check_$1"
}

[ "$1" != test ] || unpack_servers
check "$1"
if [ -n "$missing" ]; then
    if command -v apt-get >/dev/null; then
        install="apt-get update -q && apt-get install -qy --no-install-recommends$apt"
    elif command -v dnf >/dev/null; then
        install="dnf install -y$dnf"
    else
        echo "Missing: $missing. Install that with your system's package manager." >&2
        exit 1
    fi
    if [ "$(id -u)" = 0 ]; then
        DEBIAN_FRONTEND=noninteractive sh -c "$install" >&2 || true
    elif sudo -n true 2>/dev/null; then
        sudo -n env DEBIAN_FRONTEND=noninteractive sh -c "$install" >&2 || true
    fi
    check "$1"
    if [ -n "$missing" ]; then
        printf "Missing: %s. Install that with:\n    sudo sh -c '%s'\n" "$missing" "$install" >&2
        exit 1
    fi
fi
[ "$1" != build ] || echo "$python"
