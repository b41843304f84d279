#!/bin/sh
# usage: unshare --pid --fork --mount-proc sh nested-agent.sh PID CGROUP PROGRAM ARG...
# Runs a program as a kind node runs the agent, in a pid namespace of its own. There,
# PID is given to a process in CGROUP, whoever has that number in the kernel's log.
set -eu

echo $(($1 - 1)) >/proc/sys/kernel/ns_last_pid
sleep infinity &
[ $! = "$1" ]
echo $! >"$2/cgroup.procs"
shift 2
"$@" # not exec: the agent never blames its own children
