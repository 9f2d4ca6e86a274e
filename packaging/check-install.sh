#!/usr/bin/env bash
# Installs weir outside the checkout, from the archive in FOLDER and from this repository's git URL,
# and has each copy index recorded mainnet blocks: check-install.sh FOLDER [archive|git]...
# PROFILE=dev makes the second way quicker.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
archive=$(find "$(realpath "$1")" -name 'weir-*.tar.gz' | sort -V | tail -1)
shift
[ $# -gt 0 ] || set -- archive git
shared="$checkout/../shared"
blocks=40
replay=(python3 "$shared/tools/replay-rpc" "$shared/data/rpc/ethereum" 17053184 18000000 --blocks "$blocks")

work=$(mktemp -d)
cd "$work"
exec 3< <(exec "${replay[@]}" --lifetime 7200)
server=$!
trap 'kill "$server"; rm -rf "$work"' EXIT
read -r url <&3
expected=$("${replay[@]}" --expect | python3 -c 'import json, sys; print(json.load(sys.stdin)["transfers"])')

mkdir archive
tar -C archive --strip-components=1 -xzf "$archive"
test -s archive/share/man/man1/weir-serve.1
bash -n archive/share/bash-completion/completions/weir

for way in "$@"; do
    if [ "$way" = git ]; then
        # Cargo never looks for changes in a git source, so it would take the checkout's artifacts for its own.
        CARGO_TARGET_DIR="$work/build" CARGO_BUILD_BUILD_DIR="$work/build" \
            cargo install --locked --profile "${PROFILE:-release}" --root git weir-node \
            --git "file://$checkout" --rev "$(git -C "$checkout" rev-parse HEAD)"
    fi
    found=$(env -i "$way/bin/weir" --data-dir "$way/data" run archive/share/weir/plugins/erc20_transfers.wasm \
        --source "evm-rpc:$url" --from 1 --to "$blocks" | grep -o '"op":"insert"' | wc -l)
    echo "from $way: $found transfers of $expected"
    [ "$found" -eq "$expected" ]
done
