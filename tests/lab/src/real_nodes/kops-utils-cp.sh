#!/bin/sh
# Stands in for kops-utils-cp: puts each --src into each --target-dir, as a copy or with --symlink as a link.
set -eu

put='cp' targets='' sources=''
for argument; do
    case $argument in
    --symlink) put='ln -sf' ;;
    --target-dir=*) targets="$targets ${argument#*=}" ;;
    --src=*) sources="$sources ${argument#*=}" ;;
    esac
done
for target in $targets; do
    mkdir -p "$target"
    for source in $sources; do $put "$source" "$target/"; done
done
