#!/usr/bin/env bash
# Dynamo's frontend and some workers on one machine, with every socket on loopback.
#
#     runtime/dynamo.sh BUNDLE WORKERS [worker flags]
#
# PORT is the frontend's (8000). The broker takes the next two ports, and each worker one after those for
# its /health and /metrics. GPUS, such as "0 1", gives the workers their devices in turn, and "0,1 2,3"
# gives each two. ROUTER is one of Dynamo's modes. The default, kv, sends a conversation to the worker that holds it.
set -euo pipefail
usage="usage: $0 BUNDLE WORKERS [worker flags]"
bundle=${1:?$usage} workers=${2:?$usage}
shift 2
python=${PYTHON:-python} port=${PORT:-8000}
read -ra gpus <<<"${GPUS:-}"

unset "${!DYN_@}" "${!ETCD_@}" "${!OTEL_@}" "${!MODEL_EXPRESS_@}" NATS_SERVER
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
# By default Dynamo binds and advertises the first address that is not loopback.
export DYN_TCP_RPC_HOST=127.0.0.1 DYN_TCP_RESPONSE_STREAM_HOST=127.0.0.1
export DYN_SYSTEM_HOST=127.0.0.1 DYN_EVENT_PLANE_HOST=127.0.0.1
# Without a broker, its event publishers bind 0.0.0.0 whatever else is set.
xsub=tcp://127.0.0.1:$((port + 1)) xpub=tcp://127.0.0.1:$((port + 2))
export DYN_ZMQ_BROKER_URL="xsub=$xsub,xpub=$xpub"
export DYN_SELF_HOST_METADATA=0 HF_HUB_OFFLINE=1 AWS_EC2_METADATA_DISABLED=true
DYN_FILE_KV=$(mktemp -d)
export DYN_FILE_KV
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$DYN_FILE_KV"' EXIT
trap 'exit 0' INT TERM

"$python" - "$xsub" "$xpub" <<'BROKER' &
import sys, zmq
sockets = [zmq.Context.instance().socket(kind) for kind in (zmq.XSUB, zmq.XPUB)]
for socket, address in zip(sockets, sys.argv[1:]):
    socket.bind(address)
zmq.proxy(*sockets)
BROKER

"$python" -m dynamo.frontend --http-host 127.0.0.1 --http-port "$port" --discovery-backend file \
    --request-plane tcp --event-plane zmq --router-mode "${ROUTER:-kv}" &
frontend=$!

running=()
for ((worker = 0; worker < workers; worker++)); do
    if ((${#gpus[@]})); then export CUDA_VISIBLE_DEVICES=${gpus[worker % ${#gpus[@]}]}; fi
    DYN_SYSTEM_PORT=$((port + 3 + worker)) "$python" -m dflash_trt.serve.dynamo_worker "$bundle" "$@" &
    running+=($!)
done

is_any_alive() {
    for process; do kill -0 "$process" 2>/dev/null && return; done
    return 1
}
while is_any_alive "$frontend"; do
    is_any_alive "${running[@]}" || { echo "No worker is left." >&2 && exit 1; }
    sleep 0.5
done
wait "$frontend"
