#!/bin/sh
# Stands in for kOps. It hands its arguments to the test, and ends as the test answers.
set -eu
call="$(dirname "$0")/call-$$"
printf '%s\n' "$@" >"$call.partial"
mv "$call.partial" "$call.arguments"
# The folder goes when the test ends.
while [ ! -e "$call.status" ] && [ -e "$0" ]; do sleep 0.05; done
status=$(cat "$call.status")
if [ "$status" = 0 ]; then cat "$call.output"; else cat "$call.output" >&2; fi
exit "$status"
