#!/bin/sh
# restarts.sh ATTEMPTS COMMAND...: run a command until it succeeds, unless the guard says that a restart will not help.
# It then exits with 42. DDP_GUARD_REPORT_DIR must name a folder of this job's own.
attempts=$1
shift
trap 'signalled=yes; kill -TERM $!' TERM INT

for _ in $(seq "$attempts"); do
  "$@" &
  wait $! && exit 0
  if [ -n "${signalled:-}" ]; then
    wait $! # the ranks are saving
    exit 143
  fi
  ddp-guard should-retry || exit 42
done
exit 1
