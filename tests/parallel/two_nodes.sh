# Runs in a new network and process namespace, which is node 0; node 1 gets another, at the far end of a virtual cable.
# Every process ends with this script.
set -euo pipefail
python=$1
unshare --net sleep 600 &
far=$!
until [ "$(readlink /proc/$far/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add cable type veth peer name cable netns $far

for node in 0 1; do
  enter=(env)
  [ $node = 1 ] && enter=(nsenter --target $far --net)
  "${enter[@]}" sh -c "ip link set lo up && ip address add 192.0.2.$((node + 1))/24 dev cable && ip link set cable up"
  GLOO_SOCKET_IFNAME=cable "${enter[@]}" "$python" -m torch.distributed.run --nnodes 2 --node-rank $node \
    --log-dir logs --master-addr 192.0.2.1 -m visualgen serve pocket-4step --visual_gen_args two.yaml --storage storage &
done

until "$python" -c "import visualgen as vg; exit(not vg.Client('http://127.0.0.1:8000').health())" 2>/dev/null; do sleep 2; done
"$python" -m visualgen generate "a red car" --seed 0 --url http://127.0.0.1:8000 -o car.png --receipt receipt.json
