#!/usr/bin/env bash
# Packs a release archive: dist.sh BINARY FOLDER. It runs in the checkout, after `make plugins`.
set -euo pipefail
shopt -s nullglob

binary=$1
folder=$2
name="$("$binary" --version | tr ' ' -)-$(uname -m)-linux"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root="$work/$name"

# Laid out like /usr/local, so that unpacking there installs it.
mkdir -p "$folder" "$root"/{bin,lib/systemd/system} \
    "$root"/share/{bash-completion/completions,doc/weir,fish/vendor_completions.d,man/man1,weir/plugins,zsh/site-functions}
install -s "$binary" "$root/bin/weir"
"$binary" completions bash > "$root/share/bash-completion/completions/weir"
"$binary" completions fish > "$root/share/fish/vendor_completions.d/weir.fish"
"$binary" completions zsh > "$root/share/zsh/site-functions/_weir"
"$binary" man "$root/share/man/man1"
cp packaging/weir.service "$root/lib/systemd/system"
cp packaging/weir.toml "$root/share/weir"
cp target/plugins/*.wasm "$root/share/weir/plugins"
cp -r LICENSE ./*.md docs "$root/share/doc/weir"

tar -C "$work" --sort=name --owner=0 --group=0 --mode=u+rw,go=rX -czf "$folder/$name.tar.gz" "$name"
(cd "$folder" && sha256sum "$name.tar.gz" > "$name.tar.gz.sha256")
echo "$folder/$name.tar.gz"
