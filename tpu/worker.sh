#!/usr/bin/env bash
# The launcher's side on each TPU host. gcloud repeats a command whose connection broke, so each is safe to repeat.
# usage: worker.sh install | set-up | start ATTEMPT [serve] FLAG... | container FLAG... | report OFFSET | stop
set -euo pipefail
pod=$PWD/jaxrl-pod

# Sets what the bundle says, and the variables of the user's code.
enter() {
  local own_python=
  # shellcheck source=/dev/null
  source "$pod/options"
  set -a
  # shellcheck source=/dev/null
  [ ! -f "$pod/environment" ] || source "$pod/environment"
  set +a
  python=${own_python:-$pod/venv/bin/python}
  PATH=$(dirname "$python"):$PATH
  export PYTHONPATH=$pod/src${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
  cd "$pod/work"
}

install() {
  mkdir -p "$pod"
  exec 8>"$pod/installing"
  flock 8
  halt
  # work/ stays, since it may hold a run folder.
  rm -rf "$pod/src" "$pod/attempt"
  tar -xzf jaxrl-bundle.tar.gz -C "$pod" --no-same-owner
  [ ! -f jaxrl-environment ] || mv jaxrl-environment "$pod/environment"
  set_up 8>&-
}

set_up() {
  local requirements='' hook=''
  enter
  if [ "$python" = "$pod/venv/bin/python" ]; then
    # The TPU runtimes come with Python 3.10. uv fetches a newer one.
    if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      python3 -m pip install --quiet --upgrade --target "$pod/uv" uv
      "$pod/uv/bin/uv" venv --quiet --seed --clear --no-project --python 3.12 "$pod/venv"
    fi
    PYTHON=python3 "$pod/src/scripts/install" "$pod/venv" tpu
  fi
  [ -z "$requirements" ] || "$python" -m pip install --quiet --requirement "$requirements"
  [ -z "$hook" ] || bash -e "./$hook"
}

train() {
  enter
  if [ "$1" = serve ]; then
    # Only host 0 listens, and only at its address on the pod's network.
    local address
    read -r address _ < <(hostname -I)
    exec "$python" -P -c 'import sys, jaxrl.cli; sys.exit(jaxrl.cli.main())' "$@" "--host=$address"
  fi
  exec "$python" -P -m jaxrl.main "$@"
}

# One host's end brings down all the others, and a JobSet acts on the first that it sees. So the cause has to show first:
# a preemption or a stop at once, a failure after one delay, and a host that only lost another (75) after two.
container() {
  local child='' told='' status=0 delay=${JAXRL_EXIT_DELAY:-0}
  trap 'told=yes; kill -TERM $child 2>/dev/null || true' TERM INT
  run_child train "$@"
  local ended=$status
  case $ended in
    0 | 143) ;;
    75) run_child sleep $((2 * delay)) ;;
    *) run_child sleep "$delay" ;;
  esac
  exit "$ended"
}

# For `container`, whose variables it sets. The shell handles a signal only while it waits for a background process.
run_child() {
  status=143
  [ -z "$told" ] || return 0
  "$@" &
  child=$!
  [ -z "$told" ] || kill -TERM "$child"
  while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done
  wait "$child" && status=0 || status=$?
}

start() {
  [ "$(cat "$pod/attempt" 2>/dev/null)" != "$1" ] || return 0
  # The lock is held for as long as the trainer lives. Unlike a process id, it cannot outlast a reboot.
  exec 9>"$pod/running"
  flock --timeout 10 9
  rm -f "$pod/exit" "$pod/stopped" "$pod/pid"
  echo "$1" >"$pod/attempt"
  setsid bash "$0" watch "${@:2}" </dev/null >>"$pod/log" 2>&1 &
  until [ -s "$pod/pid" ] || ! kill -0 $! 2>/dev/null; do sleep 0.1; done
}

watch() {
  trap : TERM HUP # at shutdown, outlive the trainer
  local status=0
  (
    echo "$BASHPID $$" >"$pod/pid"
    train "$@"
  ) 9>&- || status=$?
  echo "$status" >"$pod/exit"
}

running() {
  [ -f "$pod/running" ] && ! flock --shared --nonblock "$pod/running" true
}

halt() {
  running || return 0
  local trainer group
  read -r trainer group <"$pod/pid"
  kill -TERM "$trainer" || true
  flock --shared --timeout 600 "$pod/running" true || kill -KILL -- "-$group"
}

# One line of state, attempt and the log's size. Then the log from the offset on, or its last megabyte.
report() {
  local state size from
  if running; then
    state=running
  elif [ -f "$pod/stopped" ]; then
    state=stopped
  else
    state=$(cat "$pod/exit" 2>/dev/null || echo gone)
  fi
  size=$(stat --format=%s "$pod/log" 2>/dev/null || echo 0)
  from=$(($1 > size - 1000000 ? $1 : size - 1000000))
  echo "jaxrl-report $state $(cat "$pod/attempt" 2>/dev/null || echo none.0) $size"
  ((size <= from)) || dd if="$pod/log" iflag=skip_bytes,count_bytes skip="$from" count=$((size - from)) status=none
}

stop() {
  touch "$pod/stopped"
  halt
}

case $1 in
  install) install ;;
  set-up) set_up ;;
  start) start "${@:2}" ;;
  container) container "${@:2}" ;;
  report) report "$2" ;;
  stop) stop ;;
  watch) watch "${@:2}"; exit ;; # read no further: a new copy may have replaced this file by then
esac
