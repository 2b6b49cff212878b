#!/usr/bin/env bash
# A week with your own model, which is in days.py. It needs the `serve` extra, and uses a GPU if
# there is one. It works in the empty folder that you name, or else in a temporary one.
set -euo pipefail
days="$(cd "$(dirname "$0")" && pwd)/days.py"
cd "${1:-$(mktemp -d)}"

echo "Monday: train in one process, and save."
python "$days" monday

echo "Tuesday: go on with two ranks and little memory, and write a delta."
torchrun --standalone --nproc-per-node 2 "$days" tuesday
heterps verify saves/monday saves/tuesday

echo "Wednesday: serve the latest save, on a free port."
heterps serve saves/monday --watch saves --port 0 >server.txt &
server=$!
trap 'kill $server; wait $server' EXIT
until grep -qs Serving server.txt; do kill -0 $server; sleep 0.2; done
url=$(sed -n 's/^Listening on //p' server.txt)
python "$days" wednesday "$url"

echo "Thursday: erase a user from the tables, the server and the disk."
python "$days" thursday "$url"
rm -r saves/monday saves/tuesday saves/erased # The first two hold the row, and the last needs them.
heterps inspect saves/thursday --table user --key 7000000000000000042

echo "Friday: predict."
python "$days" friday
