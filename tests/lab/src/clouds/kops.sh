#!/usr/bin/env bash
# Stands in for kOps. The simulated cloud does the work, and answers with the output.
set -eu
exec 3<>"/dev/tcp/127.0.0.1/$(cat "$0.port")"
arguments="$*"
printf 'POST /kops HTTP/1.0\r\nContent-Length: %s\r\n\r\n%s' "${#arguments}" "$arguments" >&3
read -r _ status _ <&3
while read -r header <&3 && [ "$header" != $'\r' ]; do :; done
if [ "$status" = 200 ]; then cat <&3; else cat <&3 >&2 && exit 1; fi
