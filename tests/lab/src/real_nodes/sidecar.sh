#!/bin/sh
# Answers one HTTP request as the sidecar of an API server does: 200 while the node's own etcd answers.

while read -r line && [ "${#line}" -gt 1 ]; do :; done
if wget -q -T 2 -O /dev/null http://127.0.0.1:4001/health 2>/dev/null; then
    status='200 OK' body='ok'
else
    status='500 Internal Server Error' body='[-]etcd failed: reason withheld'
fi
printf 'HTTP/1.0 %s\r\nContent-Type: text/plain\r\nContent-Length: %s\r\n\r\n%s' "$status" "${#body}" "$body"
